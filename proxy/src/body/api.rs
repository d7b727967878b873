//! Lists the APIs that generate text.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    /// Takes and gives token ids.
    Generate,
    /// Takes text or ids, and has its counts in each event.
    NativeGenerate,
}

impl Api {
    pub const ALL: [Self; 6] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::Generate,
        Self::NativeGenerate,
    ];

    pub const fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/inference/v1/generate",
            Self::NativeGenerate => "/generate",
        }
    }

    /// Whether only one engine has it.
    pub fn is_engines_own(self) -> bool {
        matches!(self, Self::Generate | Self::NativeGenerate)
    }
}
