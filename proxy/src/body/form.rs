//! Reads the `model` field of a multipart form.
//!
//! A tenant's access depends on it, so a form that a worker could read in another way has none.

use memchr::memmem;

/// The most that a part's headers, or the model's name, may take.
const MAX_HEAD: usize = 4096;
const MAX_HEADERS: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum FormError {
    #[error("the body is not a well-formed multipart form")]
    Malformed,
    #[error("the form has more than one model field")]
    SeveralModels,
}

/// This reads the whole form.
pub(crate) fn model_in_form(content_type: &[u8], form: &[u8]) -> Result<Option<String>, FormError> {
    let boundary = only_parameter(content_type, b"boundary").ok_or(FormError::Malformed)?;
    let delimiter = [b"\r\n--", boundary].concat();
    let next_delimiter = memmem::Finder::new(&delimiter);
    let mut rest = (form.strip_prefix(&delimiter[2..])).ok_or(FormError::Malformed)?;
    let mut model = None;
    while !rest.starts_with(b"--") {
        let end = next_delimiter.find(rest).ok_or(FormError::Malformed)?;
        let (name, value) = field(&rest[..end]).ok_or(FormError::Malformed)?;
        if name == b"model" && model.replace(value).is_some() {
            return Err(FormError::SeveralModels);
        }
        rest = &rest[end + delimiter.len()..];
    }
    let model = model.filter(|name| name.len() <= MAX_HEAD);
    Ok(model.map(|name| String::from_utf8_lossy(name).into_owned()))
}

/// The name and the value of the part that follows a delimiter.
fn field(part: &[u8]) -> Option<(&[u8], &[u8])> {
    let part = part.strip_prefix(b"\r\n")?;
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let parsed = httparse::parse_headers(&part[..part.len().min(MAX_HEAD)], &mut headers);
    let httparse::Status::Complete((length, headers)) = parsed.ok()? else {
        return None;
    };
    let dispositions =
        (headers.iter()).filter(|header| header.name.eq_ignore_ascii_case("content-disposition"));
    let name = only_parameter(only(dispositions)?.value, b"name")?;
    Some((name, &part[length..]))
}

/// Parsers differ on repeats, escapes and forms such as `name*`, and on what counts as being
/// inside quotes. So any of those gives `None`.
fn only_parameter<'a>(header: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let starts_with_name = |text: &[u8]| {
        let start = text.trim_ascii_start().get(..name.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(name))
    };
    let pieces = || header.split(|&byte| byte == b';');
    let parameter = only(pieces().filter(|piece| starts_with_name(piece)))?;
    let mut earlier = pieces().take_while(|piece| !starts_with_name(piece));
    let is_outside_quotes = earlier.all(|piece| {
        !piece.contains(&b'\\') && memchr::memchr_iter(b'"', piece).count().is_multiple_of(2)
    });
    let ([b'"', value @ .., b'"'] | value) =
        parameter.trim_ascii()[name.len()..].strip_prefix(b"=")?;
    let is_plain = !value.iter().any(|byte| b"\"\\%".contains(byte)) && value == value.trim_ascii();
    (is_outside_quotes && is_plain && !value.is_empty()).then_some(value)
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::{FormError::*, *};

    fn read(parts: &[(&str, &str)]) -> Result<Option<String>, FormError> {
        let part = |(parameters, value): &(_, _)| {
            format!("--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n")
        };
        let form = parts.iter().map(part).collect::<String>() + "--b--\r\n";
        model_in_form(br#"multipart/form-data; boundary="b""#, form.as_bytes())
    }

    #[test]
    fn the_model_is_the_field_of_that_name_and_nothing_that_looks_like_it() {
        let model = (r#"name="model""#, "whisper");
        let lookalike = "; name=\"model\"\r\n\r\nother";
        let file = (r#"name="file"; filename="model""#, lookalike);
        for parts in [
            &[file, model][..],
            &[model, file],
            &[("name=model", "whisper")],
        ] {
            assert_eq!(read(parts), Ok(Some("whisper".into())));
        }
        assert_eq!(read(&[file]), Ok(None));
    }

    #[test]
    fn a_form_that_could_name_another_model_is_refused() {
        for (second, error) in [
            (r#"name="model""#, SeveralModels),
            ("NAME=model", SeveralModels),
            (r#"name="a"; name="model""#, Malformed),
            ("name*=utf-8''model", Malformed),
            (r#"name="mod\el""#, Malformed),
            (r#"filename="a; name=b; c""#, Malformed),
            (
                "name=a\r\nContent-Disposition: form-data; name=model",
                Malformed,
            ),
        ] {
            let parts = [(r#"name="model""#, "own"), (second, "other")];
            assert_eq!(read(&parts), Err(error), "{second}");
        }
        let twice = model_in_form(b"multipart/form-data; boundary=a; boundary=b", b"--a--");
        assert_eq!(twice, Err(Malformed));
    }
}
