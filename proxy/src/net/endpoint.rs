//! Parses and checks the addresses of workers. These types hold only text that is safe to put in a
//! header, a request id, a metric label or JSON.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use hyper::http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};

const MAX_PATH: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum Host {
    Ip(IpAddr),
    /// A name has letters, digits, dots and dashes. Underscores could imitate the markers in a
    /// request id, so only a URL from an operator may have them.
    Name(Box<str>),
}

/// Refuses addresses that cannot be a worker's, because a registered worker is sent prompts and
/// keys. The link-local ranges include the clouds' metadata services.
pub(crate) fn check_worker_ip(ip: IpAddr) -> Result<(), &'static str> {
    const EC2_METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
    match ip.to_canonical() {
        ip if ip.is_unspecified() => Err("is an unspecified address"),
        ip if ip.is_multicast() => Err("is a multicast address"),
        IpAddr::V4(ip) if ip.is_broadcast() => Err("is the broadcast address"),
        IpAddr::V4(ip) if ip.is_link_local() => Err("is a link-local address"),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Err("is a link-local address"),
        IpAddr::V6(EC2_METADATA) => Err("is a metadata service's address"),
        _ => Ok(()),
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text, b"-")
    }
}

impl Host {
    fn parse(text: &str, punctuation: &[u8]) -> Result<Self, &'static str> {
        let bare = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        if let Ok(ip) = bare.unwrap_or(text).parse::<IpAddr>() {
            return check_worker_ip(ip).map(|()| Self::Ip(ip.to_canonical()));
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || punctuation.contains(&b))
        };
        // A final dot is kept, because it tells the resolver to skip its search list.
        let name = text.strip_suffix('.').unwrap_or(text);
        // Resolvers read `2852039166` and `0xa9.1` as addresses.
        let last = name.rsplit('.').next().unwrap_or(name).to_ascii_lowercase();
        let is_number = last.bytes().all(|b| b.is_ascii_digit()) || last.starts_with("0x");
        if name.len() <= 253 && name.split('.').all(is_label) && !is_number {
            Ok(Self::Name(text.to_ascii_lowercase().into()))
        } else {
            Err("has a host that is neither an IP address nor a DNS name")
        }
    }
}

/// IPv6 comes without brackets, as vLLM writes it.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

pub(crate) fn parse_port(text: &str) -> Result<u16, &'static str> {
    let digits = text.bytes().all(|b| b.is_ascii_digit());
    let port = text.parse().ok().filter(|&port| digits && port != 0);
    port.ok_or("has a port that is not 1 to 65535")
}

/// Reads a path that other paths go below, and drops its final slash. Such a path has no escapes and
/// no dot segments, so every server reads it in the same way.
pub(crate) fn parse_path_prefix(text: &str) -> Result<PathAndQuery, &'static str> {
    const PROBLEM: &str =
        "has a path that is not like /a/b, with at most 256 letters, digits and any of -._~:";
    let path = text.strip_suffix('/').unwrap_or(text);
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-._~:".contains(&b))
    };
    match path.strip_prefix('/') {
        Some(rest) if path.len() <= MAX_PATH && rest.split('/').all(is_plain) => {
            path.parse().map_err(|_| PROBLEM)
        }
        _ => Err(PROBLEM),
    }
}

/// A worker's HTTP server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Endpoint {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    /// The path that the worker's routes are below, as behind a gateway.
    pub path: Option<PathAndQuery>,
}

impl Endpoint {
    pub fn new(host: Host, port: u16, tls: bool) -> Self {
        Self {
            host,
            port,
            tls,
            path: None,
        }
    }

    /// Reads `host:port`, with or without a scheme. TLS is used if `tls` is set or the scheme is
    /// `https`.
    pub fn parse(text: &str, tls: bool) -> Result<Self, &'static str> {
        let (tls, authority) = match text.split_once("://") {
            Some(("http", rest)) => (tls, rest),
            Some(("https", rest)) => (true, rest),
            Some(_) => return Err("has a scheme other than http or https"),
            None => (tls, text),
        };
        let (host, port) = authority.rsplit_once(':').ok_or("has no port")?;
        Ok(Self::new(host.parse()?, parse_port(port)?, tls))
    }

    /// Reads a URL as an operator writes it: the port may be left out, container names have
    /// underscores, and a path may follow.
    pub fn from_url(url: &str) -> Result<Self, &'static str> {
        let (tls, rest) = match url.split_once("://") {
            Some(("http", rest)) => (false, rest),
            Some(("https", rest)) => (true, rest),
            _ => return Err("does not start with http:// or https://"),
        };
        if rest.contains(['?', '#', '@']) {
            return Err("has more than a host, a port and a path");
        }
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let path = match path {
            "" | "/" => None,
            // This is the base URL of an OpenAI client. Such a worker would never pass a probe.
            "/v1" | "/v1/" => return Err("ends in /v1, which the proxy adds itself"),
            path => Some(parse_path_prefix(path)?),
        };
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (host, parse_port(port)?),
            _ => (authority, if tls { 443 } else { 80 }),
        };
        Ok(Self {
            host: Host::parse(host, b"-_")?,
            port,
            tls,
            path,
        })
    }

    /// Like [`Self::from_url`], but `host:port` needs no scheme, and then gets TLS if `tls` is set.
    pub fn from_url_or_address(text: &str, tls: bool) -> Result<Self, &'static str> {
        if text.contains("://") {
            Self::from_url(text)
        } else if text.contains(':') {
            Self::from_url(&format!("http://{text}")).map(|url| Self { tls, ..url })
        } else {
            Err("is neither a URL nor HOST:PORT")
        }
    }

    /// `host:port`, as in a URL.
    pub fn authority(&self) -> String {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => format!("[{ip}]:{}", self.port),
            host => format!("{host}:{}", self.port),
        }
    }

    /// The request target for one of the worker's routes.
    pub fn target(&self, route: PathAndQuery) -> PathAndQuery {
        let Some(path) = &self.path else {
            return route;
        };
        // Only a target of about 64 KiB can fail here. The worker answers the bare path with 404.
        PathAndQuery::try_from(format!("{path}{route}")).unwrap_or_else(|_| path.clone())
    }

    pub fn url(&self) -> String {
        format!("{}://{self}", if self.tls { "https" } else { "http" })
    }
}

/// The URL without its scheme. The fleet knows a worker by this name.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.as_ref().map_or("", PathAndQuery::as_str);
        write!(f, "{}{path}", self.authority())
    }
}

impl Serialize for Host {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl TryFrom<String> for Host {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.url()
    }
}

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        Self::from_url(&url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_cannot_be_a_workers_are_refused() {
        for host in [
            "0.0.0.0",
            "::",
            "169.254.169.254",
            "::ffff:169.254.169.254",
            "fe80::1",
            "fd00:ec2::254",
            "224.0.0.1",
            "ff02::1",
            "255.255.255.255",
            "2852039166",
            "0xa9fea9fe",
            "169.254.43518",
            "a_b",
            "a b",
            "a\r\nb",
            "a,notify:1",
            "a..b",
            "a..",
            ".",
            "127.0.0.1.",
            "",
        ] {
            assert!(host.parse::<Host>().is_err(), "{host:?}");
        }
        for host in [
            "127.0.0.1",
            "10.1.2.3",
            "::1",
            "2001:db8::1",
            "node-7.pods.example",
            "node-7.pods.example.",
        ] {
            assert_eq!(host.parse::<Host>().unwrap().to_string(), host);
        }
    }

    #[test]
    fn a_url_may_leave_out_its_port_and_may_have_a_plain_path() {
        let read = |url| Endpoint::from_url(url).map(|endpoint| endpoint.url());
        assert_eq!(read("https://Vllm_P/").unwrap(), "https://vllm_p:443");
        assert_eq!(read("http://[::1]").unwrap(), "http://[::1]:80");
        assert_eq!(
            read("http://[::1]/a:1/B/").unwrap(),
            "http://[::1]:80/a:1/B"
        );
        for url in [
            "a:80",
            "http://a//",
            "http://a/b//c",
            "http://a/b/..",
            "http://a/%2e%2e",
            "http://a/b?c",
            "http://a/b#c",
            "http://a/b@1",
            "http://a/b\"",
            "http://a/v1",
            "http://user@a",
            "grpc://a:1",
            "http://169.254.169.254",
        ] {
            assert!(read(url).is_err(), "{url}");
        }
    }

    #[test]
    fn ipv6_is_read_with_or_without_brackets() {
        for text in [
            "2001:db8::1:8100",
            "[2001:db8::1]:8100",
            "http://[2001:db8::1]:8100",
        ] {
            assert_eq!(
                Endpoint::parse(text, false).unwrap().url(),
                "http://[2001:db8::1]:8100"
            );
        }
    }
}
