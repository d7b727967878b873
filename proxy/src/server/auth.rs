//! Checks a caller's key, or for administrative routes its address, and finds its tenant.

use std::{net::IpAddr, sync::Arc};

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderName, ORIGIN},
};

use crate::{
    config::{Config, Key, Keys},
    error::Error,
    net::networks,
    scheduler::{Directory, Tenant},
};

/// Where Anthropic's clients put their key.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessLevel {
    Client,
    /// For whatever names workers or their adapters. With a tenants file, that is for administrators.
    Fleet,
    Admin,
    /// For a client's request that names its group. A gateway on a trusted address may pass on such a header, so that
    /// address does not stand in for a client's key.
    AdminAndClient,
}

pub(super) struct Rules<'a> {
    pub config: &'a Config,
    pub keys: &'a Keys,
    pub tenants: Option<&'a Directory>,
}

impl<'a> Rules<'a> {
    /// This also removes the proxy's own keys from the headers, so that no worker learns them.
    pub fn check(
        &self,
        needed: AccessLevel,
        peer: IpAddr,
        headers: &mut HeaderMap,
    ) -> Result<Option<Arc<Tenant>>, Error> {
        let peer = peer.to_canonical();
        let from_file = self.tenants.filter(|tenants| tenants.is_from_file);
        let mut tenant =
            from_file.and_then(|tenants| take_key(headers, |key| tenants.with_key(key)));
        let is_admin = take_one_of(&self.keys.admin, headers);
        let is_client = take_one_of(&self.keys.client, headers);
        if let Some(tenants) = from_file {
            tenant = self.named_by_gateway(tenants, peer, headers)?.or(tenant);
        }
        let mut is_a_client = || match from_file {
            Some(_) => is_client || tenant.is_some(),
            None => is_client || self.needs_no_client_key(peer, headers),
        };
        let (is_allowed, needs_trust) = match needed {
            _ if is_admin => (true, false),
            AccessLevel::Client => (is_a_client(), false),
            AccessLevel::Fleet if from_file.is_none() => (is_a_client(), false),
            AccessLevel::Fleet | AccessLevel::Admin => (true, true),
            AccessLevel::AdminAndClient => (is_a_client(), true),
        };
        if needs_trust && !self.is_trusted(peer, headers) {
            return Err(Error::Forbidden);
        }
        if !is_allowed {
            return Err(Error::Unauthorized);
        }
        Ok(tenant
            .or(self.tenants.map(|tenants| &tenants.default))
            .cloned())
    }

    /// Any web page can make a browser send a request from a trusted address.
    fn is_trusted(&self, peer: IpAddr, headers: &HeaderMap) -> bool {
        let is_listed = networks::contain(&self.config.access.admin_allow, peer);
        (is_listed || (peer.is_loopback() && self.keys.admin.is_empty()))
            && !headers.contains_key(ORIGIN)
    }

    /// The proxy adds the workers' key to every leg, so a caller from another host must have that key.
    fn needs_no_client_key(&self, peer: IpAddr, headers: &mut HeaderMap) -> bool {
        let worker_key = self.keys.worker.as_slice();
        self.keys.client.is_empty()
            && (worker_key.is_empty()
                || peer.is_loopback()
                || self.config.access.allow_anonymous_clients
                || take_one_of(worker_key, headers))
    }

    fn named_by_gateway(
        &self,
        tenants: &'a Directory,
        peer: IpAddr,
        headers: &HeaderMap,
    ) -> Result<Option<&'a Arc<Tenant>>, Error> {
        let flags = &self.config.tenancy;
        let mut values = match &flags.tenant_header {
            Some(name) if networks::contain(&flags.trusted_gateways, peer) => {
                headers.get_all(name).iter()
            }
            _ => return Ok(None),
        };
        match (values.next(), values.next()) {
            (None, _) => Ok(None),
            (Some(name), None) => {
                let tenant = name.to_str().ok().and_then(|name| tenants.named(name));
                let unknown =
                    Error::NotForTenant("the header of --tenant-header names no known tenant");
                tenant.map(Some).ok_or(unknown)
            }
            // The gateway has added its value to one that its client sent.
            (Some(_), Some(_)) => Err(Error::NotForTenant(
                "the header of --tenant-header comes twice",
            )),
        }
    }
}

fn take_one_of(keys: &[Key], headers: &mut HeaderMap) -> bool {
    let find = |token: &[u8]| keys.iter().find(|key| key.matches(token));
    !keys.is_empty() && take_key(headers, find).is_some()
}

/// Removes each header that has a key which `find` knows, and returns what it found first.
fn take_key<T>(headers: &mut HeaderMap, find: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
    let mut first = None;
    for (name, scheme) in [(AUTHORIZATION, "bearer "), (API_KEY, "")] {
        let found = headers.get_all(&name).iter().find_map(|value| {
            let (given, token) = value.as_bytes().split_at_checked(scheme.len())?;
            given
                .eq_ignore_ascii_case(scheme.as_bytes())
                .then(|| find(token.trim_ascii()))?
        });
        if found.is_some() {
            headers.remove(name);
        }
        first = first.or(found);
    }
    first
}

#[cfg(test)]
mod tests {
    use super::{AccessLevel::*, *};

    /// `keys` lists the kinds of key that the proxy has. Each key is the name of its kind.
    fn is_allowed(flags: &str, keys: &str, needed: AccessLevel, peer: &str, token: &str) -> bool {
        let key = |kind| keys.contains(kind).then(|| Key::new(kind).unwrap());
        let keys = &Keys {
            worker: key("worker"),
            client: Vec::from_iter(key("client")),
            admin: Vec::from_iter(key("admin")),
        };
        let mut headers =
            HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse().unwrap())]);
        let rules = Rules {
            config: &Config::for_test(flags),
            keys,
            tenants: None,
        };
        let checked = rules.check(needed, peer.parse().unwrap(), &mut headers);
        checked.is_ok()
    }

    #[test]
    fn admin_routes_need_the_admin_key_or_a_trusted_address() {
        for (flags, keys, peer, token, expected) in [
            ("", "client admin", "10.0.0.9", "admin", true),
            ("", "client admin", "10.0.0.9", "client", false),
            ("", "client admin", "10.0.0.9", "admi", false),
            ("", "client admin", "10.0.0.9", "admin2", false),
            ("", "client admin", "10.0.0.9", "", false),
            ("", "", "10.0.0.9", "", false),
            ("", "client", "::ffff:127.0.0.1", "", true),
            ("", "admin", "127.0.0.1", "", false),
            ("--admin-allow 127.0.0.1", "admin", "127.0.0.1", "", true),
        ] {
            let allowed = is_allowed(flags, keys, Admin, peer, token);
            assert_eq!(allowed, expected, "{flags} {keys} {peer} {token}");
        }
    }

    #[test]
    fn the_workers_key_is_not_lent_to_other_hosts() {
        for (flags, keys, peer, token, expected) in [
            ("", "", "10.0.0.9", "", true),
            ("", "worker", "10.0.0.9", "", false),
            ("", "worker", "10.0.0.9", "worker", true),
            ("", "worker", "127.0.0.1", "", true),
            ("--allow-anonymous-clients", "worker", "10.0.0.9", "", true),
            ("", "worker client", "10.0.0.9", "worker", false),
            ("--allow-anonymous-clients", "client", "10.0.0.9", "", false),
        ] {
            for needed in [Client, Fleet] {
                let allowed = is_allowed(flags, keys, needed, peer, token);
                assert_eq!(allowed, expected, "{flags} {keys} {peer} {token}");
            }
        }
    }
}
