//! Checks a caller's key, or for administrative routes its address, and finds its tenant.

use std::{net::IpAddr, sync::Arc};

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderName, ORIGIN},
};
use ipnet::IpNet;

use crate::{
    config::{Config, Key, Keys},
    error::Error,
    tenants::{Directory, Tenant},
};

/// Where Anthropic's clients put their key.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessLevel {
    Client,
    Admin,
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
        let is_open = self.keys.client.is_empty() && from_file.is_none();
        let is_trusted = || peer.is_loopback() || is_in(&self.config.access.admin_allow, peer);
        match needed {
            _ if is_admin => {}
            AccessLevel::Client if is_client || is_open || tenant.is_some() => {}
            AccessLevel::Client => return Err(Error::Unauthorized),
            // Any web page can make a browser send a request from a trusted address.
            AccessLevel::Admin if is_trusted() && !headers.contains_key(ORIGIN) => {}
            AccessLevel::Admin => return Err(Error::Forbidden),
        }
        Ok(tenant
            .or(self.tenants.map(|tenants| &tenants.default))
            .cloned())
    }

    fn named_by_gateway(
        &self,
        tenants: &'a Directory,
        peer: IpAddr,
        headers: &HeaderMap,
    ) -> Result<Option<&'a Arc<Tenant>>, Error> {
        let flags = &self.config.tenancy;
        let Some(header) = flags
            .tenant_header
            .as_ref()
            .filter(|_| is_in(&flags.trusted_gateways, peer))
        else {
            return Ok(None);
        };
        let mut values = headers.get_all(header).into_iter();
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

fn is_in(networks: &[IpNet], peer: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&peer))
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
    use super::*;

    #[test]
    fn beyond_loopback_only_the_admin_key_opens_admin_routes() {
        let keys = Keys {
            worker: None,
            client: vec![Key::new("client").unwrap()],
            admin: vec![Key::new("admin").unwrap()],
        };
        let allowed = |keys: &Keys, peer: &str, token: &str| {
            let mut headers =
                HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse().unwrap())]);
            let (config, tenants) = (&Config::for_test(""), None);
            let rules = Rules {
                config,
                keys,
                tenants,
            };
            rules
                .check(AccessLevel::Admin, peer.parse().unwrap(), &mut headers)
                .is_ok()
        };
        assert!(allowed(&keys, "10.0.0.9", "admin"));
        assert!(allowed(&keys, "::ffff:127.0.0.1", ""));
        for token in ["client", "admi", "admin2", ""] {
            assert!(!allowed(&keys, "10.0.0.9", token), "{token}");
        }
        assert!(!allowed(&Keys::default(), "10.0.0.9", ""));
    }
}
