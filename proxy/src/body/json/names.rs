//! Reads the two names in a body that routing depends on: the model and the session.

use std::borrow::Cow;

use super::Key;
use crate::body::JsonBody;

/// A longer value is not treated as a name, and is never decoded.
const MAX_NAME: usize = 4096;

/// The text of a string, however it is escaped, or the digits of a number.
fn name(value: &[u8]) -> Option<Cow<'_, str>> {
    let name = match value {
        _ if value.len() > MAX_NAME => return None,
        [b'"', plain @ .., b'"'] if !plain.contains(&b'\\') => str::from_utf8(plain).ok()?.into(),
        [b'0'..=b'9' | b'-', ..] => str::from_utf8(value).ok()?.into(),
        _ => Cow::Owned(serde_json::from_slice(value).ok()?),
    };
    Some(name).filter(|name| !name.is_empty())
}

impl JsonBody {
    pub fn model(&self) -> Option<Cow<'_, str>> {
        name(self.value(Key::Model)?)
    }

    /// Present if the body names an adapter apart from its model. It holds `None` for a list of them.
    pub fn adapter(&self) -> Option<Option<Cow<'_, str>>> {
        self.value(Key::LoraPath).map(name)
    }

    /// Takes the session from the members that vllm-router reads, in the same order, and then
    /// from the one in which coding agents name their conversation.
    pub fn session(&self) -> Option<Cow<'_, str>> {
        let nested = self.inner_value(Key::SessionParams);
        let keys = [Key::User, Key::SessionId, Key::UserId, Key::PromptCache];
        let others = keys.into_iter().filter_map(|key| self.value(key));
        nested.into_iter().chain(others).find_map(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_is_the_first_usable_name_in_vllm_routers_order() {
        for (body, session) in [
            (
                r#"{"user_id":"d","session_id":"c","user":"b","session_params":{"session_id":"a"}}"#,
                Some("a"),
            ),
            (
                r#"{"user_id":"d","session_id":"c","user":"\u0062","session_params":{}}"#,
                Some("b"),
            ),
            (r#"{"user_id":"d","session_id":7,"user":""}"#, Some("7")),
            (
                r#"{"user_id":"d","session_id":null,"session_params":3}"#,
                Some("d"),
            ),
            (r#"{"user":{},"messages":[{"user":"x"}]}"#, None),
        ] {
            let scanned = JsonBody::scan(body.into()).unwrap();
            assert_eq!(scanned.session().as_deref(), session, "{body}");
        }
    }
}
