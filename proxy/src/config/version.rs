//! What a worker can do depends on its vLLM release. This module parses just enough of a version
//! string to tell whether it comes before or after a given release.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct VllmVersion {
    numbers: [u32; 3],
    /// False for the release candidates and development builds that come before these numbers.
    released: bool,
}

impl VllmVersion {
    pub const fn release(major: u32, minor: u32) -> Self {
        Self {
            numbers: [major, minor, 0],
            released: true,
        }
    }
}

impl FromStr for VllmVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a version such as 0.35.0";
        let public = text.split('+').next().unwrap_or(text);
        let public = public.trim_start_matches('v');
        let digits = public.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (dotted, suffix) = public.split_at(digits.unwrap_or(public.len()));
        let mut parts = dotted.trim_end_matches('.').split('.').map(str::parse);
        let mut next = |default| parts.next().map_or(default, Result::ok).ok_or(EXPECTED);
        Ok(Self {
            numbers: [next(None)?, next(None)?, next(Some(0))?],
            released: suffix.is_empty() || suffix.starts_with("post"),
        })
    }
}

impl fmt::Display for VllmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        let suffix = if self.released { "" } else { ".dev" };
        write!(f, "{major}.{minor}.{patch}{suffix}")
    }
}

impl From<VllmVersion> for String {
    fn from(version: VllmVersion) -> Self {
        version.to_string()
    }
}

impl TryFrom<String> for VllmVersion {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_release_and_what_follows_it_count_as_that_release() {
        let reaches = |text: &str| {
            text.parse()
                .map(|v: VllmVersion| v >= VllmVersion::release(0, 35))
        };
        for text in [
            "0.35",
            "0.35.0+rocm7",
            "0.35.0.post1",
            "0.35.1.dev4+gabc",
            "v1.0.0",
        ] {
            assert_eq!(reaches(text), Ok(true), "{text}");
        }
        for text in [
            "0.35.0rc1",
            "0.35.0.dev9",
            "0.1.dev1+gabc",
            "0.4.0",
            "0.26.0",
        ] {
            assert_eq!(reaches(text), Ok(false), "{text}");
        }
        for text in ["dev", "", "35", "0..1", "99999999999.0"] {
            assert!(reaches(text).is_err(), "{text}");
        }
    }
}
