//! The names in a body that routing goes by: its model and its session.

use std::borrow::Cow;

use memchr::memmem;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{JsonBody, member::Key};

/// Anything longer names nothing, and is not worth decoding.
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

    /// From the members that vllm-router reads, in its order.
    pub fn session(&self) -> Option<Cow<'_, str>> {
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            session_id: &'a RawValue,
        }
        let params = self
            .value(Key::SessionParams)
            .and_then(|params| serde_json::from_slice::<Params<'_>>(params).ok());
        let nested = params.map(|params| params.session_id.get().as_bytes());
        let others = [Key::User, Key::SessionId, Key::UserId].map(|key| self.value(key));
        [nested].into_iter().chain(others).flatten().find_map(name)
    }
}

/// The `model` field of a multipart form.
pub(crate) fn model_in_form(form: &[u8]) -> Option<&str> {
    let part = &form[memmem::find(form, b"; name=\"model\"\r\n")?..];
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
    }
}
