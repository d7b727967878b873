//! Parses the head of a response, and works out where its body will end (RFC 9112, section 6.3).

use std::mem::{MaybeUninit, take};

use anyhow::{Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use hyper::{
    HeaderMap, Response, StatusCode,
    ext::ReasonPhrase,
    header::{CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue, TRANSFER_ENCODING},
};

use super::BodyDecoder;

pub(super) const MAX_HEAD: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// The proxy adds a few headers before the response goes to the client.
const ROOM_FOR_HEADERS: usize = 2;

pub(crate) struct Head {
    pub response: Response<()>,
    pub decoder: BodyDecoder,
    /// Whether the connection may take another request once the body has ended.
    pub keeps_alive: bool,
    /// What came after the head.
    pub rest: BytesMut,
}

pub(crate) struct HeadParser {
    answers_head_method: bool,
    /// The start of a head that did not come in one piece.
    partial: BytesMut,
}

impl HeadParser {
    pub fn new(answers_head_method: bool) -> Self {
        Self {
            answers_head_method,
            partial: BytesMut::new(),
        }
    }

    /// Returns the final head once it is whole. Interim ones, such as 100 Continue, are skipped.
    pub fn push(&mut self, mut input: BytesMut) -> Result<Option<Head>> {
        let was_split = !self.partial.is_empty();
        if was_split {
            self.partial.extend_from_slice(&input);
            input = take(&mut self.partial);
        }
        while let Some((mut response, is_http_11)) = take_head(&mut input)? {
            let status = response.status();
            ensure!(status != 101, "it switched protocols unasked");
            if status.is_informational() {
                continue;
            }
            let headers = response.headers_mut();
            let mut keeps_alive = is_http_11 && !says_close(headers);
            let decoder = if self.answers_head_method || matches!(status.as_u16(), 204 | 304) {
                BodyDecoder::with_length(0)
            } else if let Some(coding) = items(headers, TRANSFER_ENCODING).last() {
                ensure!(is_http_11, "HTTP/1.0 has no Transfer-Encoding");
                let is_chunked = coding.eq_ignore_ascii_case(b"chunked");
                // A length beside a coding is void, and must not reach the client.
                keeps_alive &= headers.remove(CONTENT_LENGTH).is_none();
                if is_chunked {
                    BodyDecoder::CHUNKED
                } else {
                    BodyDecoder::UNTIL_CLOSE
                }
            } else {
                content_length(headers)?.map_or(BodyDecoder::UNTIL_CLOSE, BodyDecoder::with_length)
            };
            return Ok(Some(Head {
                response,
                decoder,
                keeps_alive,
                rest: input,
            }));
        }
        // A slice would keep the thread's read buffer from being reused.
        self.partial = if was_split { input } else { input[..].into() };
        Ok(None)
    }
}

/// Removes one head from the input, and says whether it is of HTTP/1.1.
fn take_head(input: &mut BytesMut) -> Result<Option<(Response<()>, bool)>> {
    let mut fields = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let start = &input[..input.len().min(MAX_HEAD)];
    let config = httparse::ParserConfig::default();
    let length = match config.parse_response_with_uninit_headers(&mut parsed, start, &mut fields)? {
        httparse::Status::Complete(length) => length,
        httparse::Status::Partial if start.len() < MAX_HEAD => return Ok(None),
        httparse::Status::Partial => bail!("its head has more than 64 KiB"),
    };

    let mut response = Response::new(());
    let status = StatusCode::from_u16(parsed.code.unwrap_or_default())?;
    *response.status_mut() = status;
    if let Some(reason) = parsed.reason
        && Some(reason) != status.canonical_reason()
    {
        let reason = ReasonPhrase::try_from(reason.as_bytes())?;
        response.extensions_mut().insert(reason);
    }
    // The values share one copy of the head, since they outlive the read buffer.
    let copy = Bytes::copy_from_slice(&input[..length]);
    let headers = response.headers_mut();
    headers.reserve(parsed.headers.len() + ROOM_FOR_HEADERS);
    for field in parsed.headers.iter() {
        let offset = field.value.as_ptr().addr() - input.as_ptr().addr();
        let value = copy.slice(offset..offset + field.value.len());
        let name = HeaderName::try_from(field.name)?;
        headers.append(name, HeaderValue::from_maybe_shared(value)?);
    }
    let is_http_11 = parsed.version == Some(1);
    input.advance(length);
    Ok(Some((response, is_http_11)))
}

pub(crate) fn says_close(headers: &HeaderMap) -> bool {
    items(headers, CONNECTION).any(|item| item.eq_ignore_ascii_case(b"close"))
}

/// The items of a header that is a list, over all its lines.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// The length may be repeated, as long as it is the same each time.
fn content_length(headers: &HeaderMap) -> Result<Option<u64>> {
    let mut length = None;
    for item in items(headers, CONTENT_LENGTH) {
        let number = match str::from_utf8(item).map(str::parse) {
            Ok(Ok(number)) if !item.starts_with(b"+") => number,
            _ => bail!("its Content-Length is not a number"),
        };
        let first = *length.get_or_insert(number);
        ensure!(first == number, "it has two different lengths");
    }
    Ok(length)
}
