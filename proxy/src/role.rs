//! Names the part of a request that a worker runs.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Prefill,
    Decode,
    /// The worker runs whole requests, without disaggregation.
    Regular,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Prefill, Self::Decode, Self::Regular];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Regular => "regular",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
