//! These functions parse the values of flags. Each checks its range, so that the rest of the proxy
//! can use a duration or a count without checking it again.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    str::FromStr,
    time::Duration,
};

use bytesize::ByteSize;
use clap::builder::RangedI64ValueParser;
use ipnet::IpNet;

use crate::util::NEVER;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListenAddress {
    pub host: String,
    pub port: u16,
}

impl ListenAddress {
    pub fn new(host: &str, port: u16) -> Self {
        let host = match host.trim_matches(['[', ']']) {
            // ZMQ addresses use `*` for every interface.
            "*" => "0.0.0.0",
            host => host,
        };
        let host = host.to_owned();
        Self { host, port }
    }

    pub fn is_wildcard(&self) -> bool {
        let address = self.host.parse::<IpAddr>();
        address.is_ok_and(|address| address.is_unspecified())
    }

    /// Prefers IPv4 for a name such as `localhost`, because vLLM sends heartbeats only over IPv4.
    pub fn resolve(&self) -> io::Result<SocketAddr> {
        let addresses = (self.host.as_str(), self.port).to_socket_addrs()?;
        let preferred = addresses.min_by_key(SocketAddr::is_ipv6);
        preferred.ok_or_else(|| io::Error::other("the name has no address"))
    }
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.strip_prefix("tcp://").unwrap_or(text);
        let (host, port) = text.rsplit_once(':').ok_or("expected HOST:PORT")?;
        let port = port.parse().map_err(|_| "the port is not 0 to 65535")?;
        Ok(Self::new(host, port))
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

pub(crate) fn port() -> RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..)
}

/// Parses a CIDR block or a single address.
pub(crate) fn network(text: &str) -> Result<IpNet, &'static str> {
    let single = || text.parse::<IpAddr>().map(IpNet::from);
    let network = text.parse().or_else(|_| single());
    network.map_err(|_| "expected a network such as 10.0.0.0/8")
}

fn number_within(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let (least, most) = (range.start(), range.end());
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {least} to {most}"))
}

/// Parses a number of seconds, or a time with units such as `90s` or `1h 30m`.
pub(super) fn seconds_within(text: &str, range: RangeInclusive<f64>) -> Result<Duration, String> {
    let with_units = humantime::parse_duration(text).map(|time| time.as_secs_f64().to_string());
    number_within(with_units.as_deref().unwrap_or(text), range)
        .map(Duration::from_secs_f64)
        .map_err(|expected| format!("{expected}, or a time such as 90s within that many seconds"))
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    seconds_within(text, 0.0..=NEVER.as_secs_f64())
}

pub(crate) fn positive_seconds(text: &str) -> Result<Duration, String> {
    seconds_within(text, 0.001..=NEVER.as_secs_f64())
}

/// Parses a time limit in seconds, where 0 means no limit.
pub(super) fn seconds_or_never(text: &str) -> Result<Duration, String> {
    seconds(text).map(|limit| if limit.is_zero() { NEVER } else { limit })
}

pub(super) fn milliseconds(text: &str) -> Result<Duration, String> {
    let is_bare = text.parse::<f64>().is_ok();
    seconds(text).map(|time| if is_bare { time / 1000 } else { time })
}

pub(super) fn positive_milliseconds(text: &str) -> Result<Duration, String> {
    let time = milliseconds(text)?;
    (!time.is_zero())
        .then_some(time)
        .ok_or("expected a time above 0".into())
}

/// Parses a number of bytes, or a size with a unit such as `512Mi` or `2GB`.
pub(super) fn size_from<T: TryFrom<u64>>(least: u64, text: &str) -> Result<T, String> {
    let bytes = text.parse::<ByteSize>().map(|size| size.as_u64());
    let bytes = bytes.ok().filter(|&bytes| bytes >= least);
    let bytes =
        bytes.ok_or_else(|| format!("expected a size such as 512Mi, and at least {least}"))?;
    bytes.try_into().map_err(|_| "the size is too large".into())
}

pub(super) fn fraction(text: &str) -> Result<f64, String> {
    number_within(text, 0.0..=1.0)
}

pub(super) fn multiplier(text: &str) -> Result<f64, String> {
    number_within(text, 1.0..=1000.0)
}

pub(super) fn at_least_one(text: &str) -> Result<u32, &'static str> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or("expected a whole number from 1 to 4294967295")
}

/// Parses a threshold, where `off` is one that nothing reaches.
pub(super) fn count_or_off(text: &str) -> Result<u64, &'static str> {
    if text.eq_ignore_ascii_case("off") {
        Ok(u64::MAX)
    } else {
        text.parse().map_err(|_| "expected a whole number, or off")
    }
}

/// The limit on DP and TP sizes. It is larger than any size in use, and small enough that the proxy
/// can keep a slot for each rank.
pub(crate) const MAX_PARALLEL_SIZE: u16 = 1024;

pub(crate) fn parallel_size(text: &str) -> Result<u16, &'static str> {
    match text.parse() {
        Ok(size @ 1..=MAX_PARALLEL_SIZE) => Ok(size),
        _ => Err("is not 1 to 1024"),
    }
}

pub(crate) fn check_group_name(name: &str) -> Result<(), &'static str> {
    if !(1..=256).contains(&name.len()) || name.contains(char::is_control) {
        return Err("a group's name is 1 to 256 bytes of printable text");
    }
    Ok(())
}

/// For a group's weight or a worker's.
pub(crate) fn check_weight(weight: f32) -> Result<(), &'static str> {
    let is_valid = (0.0..=1e6).contains(&weight);
    is_valid
        .then_some(())
        .ok_or("a weight is a number from 0 to 1000000")
}
