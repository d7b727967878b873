//! Reads the headers in which llm-d's gateway names workers.

use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use crate::{error::Error, net::Endpoint};

/// The older name comes first and wins, because an older gateway lets clients set the newer.
const PREFILL: [HeaderName; 2] = [
    HeaderName::from_static("x-prefiller-host-port"),
    HeaderName::from_static("x-llm-d-prefiller-host-port"),
];
const RANK: HeaderName = HeaderName::from_static("x-data-parallel-host-port");
/// These are for stages that pdproxy does not run.
const UNUSED: [HeaderName; 4] = [
    HeaderName::from_static("x-encoder-hosts-ports"),
    HeaderName::from_static("x-llm-d-encoder-hosts-ports"),
    HeaderName::from_static("x-kv-cache-source-host-port"),
    HeaderName::from_static("x-llm-d-kv-cache-source-host-port"),
];

#[derive(Default)]
pub(crate) struct GatewayHeaders {
    /// One entry of the header's list, which has not been checked yet.
    pub(super) prefill: Option<String>,
    rank: Option<HeaderValue>,
}

impl GatewayHeaders {
    /// Removes all of these headers, so that no worker gets them.
    pub fn take(headers: &mut HeaderMap, takes_random_entry: bool) -> Self {
        let name = PREFILL.into_iter().find(|name| headers.contains_key(name));
        let lines = name.into_iter().flat_map(|name| headers.get_all(name));
        let entries = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
        let entries: Vec<_> = entries.map(<[u8]>::trim_ascii).collect();
        let entry = if takes_random_entry {
            fastrand::choice(&entries)
        } else {
            entries.first()
        };
        let prefill = entry.filter(|entry| !entry.is_empty());
        let prefill = prefill.map(|entry| String::from_utf8_lossy(entry).into_owned());
        for name in PREFILL.into_iter().chain(UNUSED) {
            headers.remove(name);
        }
        let rank = headers.remove(RANK).filter(|value| !value.is_empty());
        Self { prefill, rank }
    }

    /// The sidecar's port that `x-data-parallel-host-port` names, if the request has that header.
    pub(super) fn rank_address(&self) -> Result<Option<Endpoint>, Error> {
        let read = |value: &HeaderValue| Endpoint::parse(value.to_str().ok()?, false).ok();
        match &self.rank {
            Some(value) => read(value).map(Some).ok_or_else(no_such_rank),
            None => Ok(None),
        }
    }
}

pub(super) fn no_such_rank() -> Error {
    Error::BadRequest(format!(
        "{RANK} is not POD_IP with one of this sidecar's ports"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(lines: &[(&'static str, &'static str)], takes_random_entry: bool) -> Option<String> {
        let mut headers = HeaderMap::new();
        for (name, value) in lines {
            headers.append(*name, HeaderValue::from_static(value));
        }
        let taken = GatewayHeaders::take(&mut headers, takes_random_entry);
        assert!(headers.is_empty(), "{headers:?}");
        taken.prefill
    }

    #[test]
    fn the_first_entry_under_the_older_name_wins() {
        let (old, new) = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port");
        for (lines, expected) in [
            (&[(old, " a:1 , b:2")][..], Some("a:1")),
            (&[(old, "a:1"), (old, "b:2")], Some("a:1")),
            (&[(new, "b:2"), (old, "a:1")], Some("a:1")),
            (&[(new, "b:2")], Some("b:2")),
            (&[(new, "b:2"), (old, "")], None),
            (&[("x-encoder-hosts-ports", "c:3")], None),
        ] {
            assert_eq!(take(lines, false).as_deref(), expected, "{lines:?}");
        }
    }

    #[test]
    fn sampling_reaches_every_entry() {
        fastrand::seed(1);
        let name = "x-prefiller-host-port";
        let taken = (0..50).filter_map(|_| take(&[(name, "a:1,b:2"), (name, "c:3")], true));
        let taken: std::collections::BTreeSet<_> = taken.collect();
        assert_eq!(Vec::from_iter(taken), ["a:1", "b:2", "c:3"]);
    }
}
