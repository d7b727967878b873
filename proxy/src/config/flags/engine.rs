//! Names the engines that workers can run. `engine/` holds what differs between them.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EngineName {
    #[default]
    Vllm,
    Sglang,
}

impl EngineName {
    pub const ALL: [Self; 2] = [Self::Vllm, Self::Sglang];

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for EngineName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
        })
    }
}
