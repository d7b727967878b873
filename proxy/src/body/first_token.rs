//! Reads whether prefill's token could be sent as the first of a request's stream.

use super::{
    Api, JsonBody, StreamSettings, Unresumable, json::Key, labelled::labelled,
    overrides::StreamOptions,
};

labelled! {
    /// Why prefill's token is not sent. The first five follow from the request alone.
    enum NotEarly {
        Unresumable = "unresumable",
        Tools = "tools",
        Logprobs = "logprobs",
        Seed = "seed",
        Length = "length",
        NoTransfer = "no_transfer",
        Workers = "workers",
        ShortenedPrompt = "shortened_prompt",
        Stop = "stop",
        PartialCharacter = "partial_character",
        Parser = "parser",
    }
}

impl From<Unresumable> for NotEarly {
    fn from(_: Unresumable) -> Self {
        Self::Unresumable
    }
}

pub(crate) struct FirstTokenSettings {
    pub stream: StreamSettings,
    pub max_tokens: Option<u64>,
    /// Its first token may not end the answer.
    pub has_min_tokens: bool,
    pub is_greedy: bool,
    /// Every chunk has a `usage`.
    pub repeats_usage: bool,
}

impl JsonBody {
    pub fn first_token_settings(&self, api: Api) -> Result<FirstTokenSettings, NotEarly> {
        let (stream, max_tokens) = (self.stream_settings(api)?, self.max_tokens(api));
        let min_tokens = self.setting::<u64>(Key::MinTokens)?.unwrap_or(0);
        let is_greedy = self.setting::<f64>(Key::Temperature)? == Some(0.0);
        let options = self.setting::<StreamOptions>(Key::StreamOptions)?;
        if stream.has_tools {
            // Decode's parser would take the second token for the answer's start, where some formats begin a call.
            Err(NotEarly::Tools)
        } else if stream.wants_logprobs {
            Err(NotEarly::Logprobs)
        } else if !is_greedy && self.value(Key::Seed).is_some() {
            // Decode would begin the seed's random numbers again.
            Err(NotEarly::Seed)
        } else if max_tokens.is_some_and(|most| most < min_tokens.max(2)) {
            Err(NotEarly::Length)
        } else {
            let repeats = options.and_then(|options| options.continuous_usage_stats);
            Ok(FirstTokenSettings {
                repeats_usage: stream.wants_usage && repeats.is_some_and(|repeats| repeats == true),
                stream,
                max_tokens,
                has_min_tokens: min_tokens > 0,
                is_greedy,
            })
        }
    }
}
