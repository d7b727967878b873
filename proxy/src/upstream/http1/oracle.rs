//! Checks the parsers against hyper's client, for the tests and the fuzzer.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http_body_util::Empty;
use hyper::{
    HeaderMap, Request, Response,
    body::Body,
    client::conn::http1,
    ext::ReasonPhrase,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, duplex};

use super::{BodyProgress, HeadParser, body::MAX_FRAMING};
use crate::util::pieces::pieces;

/// What a client makes of all that a worker sent before it closed the connection.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Reading {
    pub head: Option<(u16, Option<ReasonPhrase>, HeaderMap)>,
    pub body: Vec<u8>,
    pub is_whole: bool,
}

impl Reading {
    fn note_head<B>(&mut self, response: &Response<B>) {
        let mut headers = response.headers().clone();
        // hyper passes on a length that a coding has made void.
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        let reason = response.extensions().get().cloned();
        self.head = Some((response.status().as_u16(), reason, headers));
    }
}

/// Also returns whether the connection could be used again.
pub(super) fn read<'a>(mut pieces: impl Iterator<Item = &'a [u8]>) -> (Reading, bool) {
    let (mut reading, mut parser) = (Reading::default(), HeadParser::new(false));
    let head = pieces.find_map(|piece| parser.push(piece.into()).transpose());
    let Some(Ok(mut head)) = head else {
        return (reading, false);
    };
    reading.note_head(&head.response);
    for mut piece in [head.rest].into_iter().chain(pieces.map(BytesMut::from)) {
        head.decoder.decode(&mut piece);
        reading.body.extend_from_slice(&piece);
    }
    head.decoder.close();
    let status = head.decoder.status();
    reading.is_whole = status.is_whole();
    (reading, head.keeps_alive && status == BodyProgress::Ended)
}

/// Also returns hyper's error, if there was one.
fn read_with_hyper(answer: &[u8]) -> (Reading, String) {
    let (ours, mut theirs) = duplex(1 << 20);
    let handshake = http1::handshake(TokioIo::new(ours)).now_or_never();
    let (mut sender, connection) = handshake.unwrap().unwrap();
    let mut connection = pin!(connection.fuse());
    let cx = &mut Context::from_waker(Waker::noop());
    let mut response = pin!(sender.send_request(Request::new(Empty::<Bytes>::new())));
    assert!(connection.as_mut().poll(cx).is_pending());
    theirs.write_all(answer).now_or_never().unwrap().unwrap();
    theirs.shutdown().now_or_never().unwrap().unwrap();

    let mut reading = Reading::default();
    let mut response = loop {
        let _ = connection.as_mut().poll(cx);
        match response.as_mut().poll(cx) {
            Poll::Ready(Ok(response)) => break response,
            Poll::Ready(Err(error)) => return (reading, format!("{error:?}")),
            Poll::Pending => {}
        }
    };
    reading.note_head(&response);
    loop {
        match Pin::new(response.body_mut()).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => {
                reading.body.extend(frame.data_ref().into_iter().flatten())
            }
            Poll::Ready(Some(Err(error))) => return (reading, format!("{error:?}")),
            Poll::Ready(None) => break,
            Poll::Pending => drop(connection.as_mut().poll(cx)),
        }
    }
    reading.is_whole = true;
    (reading, String::new())
}

/// Panics unless an answer reads the same whole, cut into pieces of `steps` bytes, and by hyper.
pub(crate) fn check_any_split(answer: &[u8], steps: &[u8]) {
    // The limits are not hyper's, and have tests of their own.
    let answer = &answer[..answer.len().min(MAX_FRAMING)];
    let whole = read([answer].into_iter());
    assert_eq!(read(pieces(answer, steps)), whole);

    let (mut expected, error) = read_with_hyper(answer);
    // No leg asks for another protocol.
    if matches!(expected.head, Some((101, ..))) {
        expected = Reading::default();
    }
    // Trailers are never used, so only their framing is checked. These errors are about their contents.
    if expected.head.is_some() && error.contains("error: Header") {
        expected.is_whole = true;
    }
    assert_eq!(whole.0, expected, "{error}");
}
