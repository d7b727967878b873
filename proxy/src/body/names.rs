//! Reads the two names in a body that routing depends on: the model and the session.

use std::borrow::Cow;

use memchr::memmem;

use super::{
    JsonBody,
    member::{Key, Summary},
};

/// A longer value is not treated as a name, and is never decoded.
const MAX_NAME: usize = 4096;
/// A form's fields come before or after its file, so only this much of each end is searched.
const FORM_SEARCH_BYTES: usize = 1 << 20;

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

    /// Takes the session from the members that vllm-router reads, in the same order.
    pub fn session(&self) -> Option<Cow<'_, str>> {
        let nested = match self.summary(Key::SessionParams) {
            Some(Summary::SessionId(value)) => Some(&self.bytes[value.clone()]),
            _ => None,
        };
        let others = [Key::User, Key::SessionId, Key::UserId].map(|key| self.value(key));
        [nested].into_iter().chain(others).flatten().find_map(name)
    }
}

/// The `model` field of a multipart form.
pub(crate) fn model_in_form(form: &[u8]) -> Option<&str> {
    let find_in = |start: usize| {
        let window = &form[start..form.len().min(start + FORM_SEARCH_BYTES)];
        Some(start + memmem::find(window, b"; name=\"model\"\r\n")?)
    };
    let start = find_in(0).or_else(|| find_in(form.len().checked_sub(FORM_SEARCH_BYTES)?))?;
    let part = &form[start..form.len().min(start + MAX_NAME)];
    let value = &part[memmem::find(part, b"\r\n\r\n")? + 4..];
    str::from_utf8(&value[..memchr::memchr(b'\r', value)?]).ok()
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
            assert_eq!(
                JsonBody::scan(body.into()).unwrap().session().as_deref(),
                session,
                "{body}"
            );
        }
    }

    #[test]
    fn a_forms_model_is_not_a_file_of_that_name() {
        let form = b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"model\"\r\n\r\nRIFF\r\n\
                     --b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwhisper\r\n--b--";
        assert_eq!(model_in_form(form), Some("whisper"));
        assert_eq!(model_in_form(&form[..80]), None);
        let file = vec![b'x'; 3 * FORM_SEARCH_BYTES];
        for parts in [[&file, &form[..]], [form, &file]] {
            assert_eq!(model_in_form(&parts.concat()), Some("whisper"));
        }
    }
}
