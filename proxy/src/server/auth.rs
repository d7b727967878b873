//! Checks a caller's key, or for administrative routes its address.

use std::net::IpAddr;

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderName, ORIGIN},
};
use ipnet::IpNet;

use crate::{
    config::{Key, Keys},
    error::Error,
};

/// Where Anthropic's clients put their key.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessLevel {
    Client,
    Admin,
}

/// This also removes the proxy's own keys from the headers, so that no worker learns them.
pub(super) fn check(
    keys: &Keys,
    admin_networks: &[IpNet],
    needed: AccessLevel,
    peer: IpAddr,
    headers: &mut HeaderMap,
) -> Result<(), Error> {
    let is_admin = take_key(&keys.admin, headers);
    let is_client = take_key(&keys.client, headers) || keys.client.is_empty();
    match needed {
        _ if is_admin => Ok(()),
        AccessLevel::Client if is_client => Ok(()),
        AccessLevel::Client => Err(Error::Unauthorized),
        // Any web page can make a browser send a request from a trusted address.
        AccessLevel::Admin if is_trusted(peer, admin_networks) && !headers.contains_key(ORIGIN) => {
            Ok(())
        }
        AccessLevel::Admin => Err(Error::Forbidden),
    }
}

fn is_trusted(peer: IpAddr, networks: &[IpNet]) -> bool {
    let peer = peer.to_canonical();
    peer.is_loopback() || networks.iter().any(|network| network.contains(&peer))
}

fn take_key(keys: &[Key], headers: &mut HeaderMap) -> bool {
    if keys.is_empty() {
        return false;
    }
    let mut found = false;
    for (name, scheme) in [(AUTHORIZATION, "bearer "), (API_KEY, "")] {
        let parts = headers
            .get(&name)
            .and_then(|value| value.as_bytes().split_at_checked(scheme.len()));
        if parts.is_some_and(|(given, token)| {
            given.eq_ignore_ascii_case(scheme.as_bytes())
                && keys.iter().any(|key| key.matches(token.trim_ascii()))
        }) {
            headers.remove(name);
            found = true;
        }
    }
    found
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
            check(
                keys,
                &[],
                AccessLevel::Admin,
                peer.parse().unwrap(),
                &mut headers,
            )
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
