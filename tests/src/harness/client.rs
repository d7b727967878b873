//! An HTTP client with one connection, so that a test decides when it opens and closes.

use std::{io, net::SocketAddr};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    HeaderMap, Request,
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};

use super::PATIENCE;

pub enum Client {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Client {
    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Self::over(stream).await
    }

    pub async fn over(
        io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(io))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self::Http1(sender))
    }

    /// The proxy can send `window` bytes of a response that have not been read.
    pub async fn connect_http2(address: SocketAddr, window: u32) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let handshake = builder
            .initial_stream_window_size(window)
            .handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self::Http2(sender))
    }

    /// Another handle on the same connection, which only HTTP/2 allows.
    pub fn share(&self) -> Option<Self> {
        match self {
            Self::Http1(_) => None,
            Self::Http2(sender) => Some(Self::Http2(sender.clone())),
        }
    }

    /// `line` is the method and the target, such as `GET /health`.
    pub async fn send(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> io::Result<Reply> {
        let (method, target) = line.split_once(' ').expect("a method and a target");
        let authority = if matches!(self, Self::Http2(_)) {
            "http://proxy"
        } else {
            ""
        };
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{authority}{target}"))
            .header("host", "proxy");
        if !headers.iter().any(|(name, _)| *name == "content-type") {
            request = request.header("content-type", "application/json");
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request
            .body(Full::new(body.into()))
            .map_err(io::Error::other)?;
        let response = match self {
            Self::Http1(sender) => {
                sender.ready().await.map_err(io::Error::other)?;
                timeout(PATIENCE, sender.send_request(request)).await?
            }
            Self::Http2(sender) => timeout(PATIENCE, sender.send_request(request)).await?,
        };
        let (head, body) = response.map_err(io::Error::other)?.into_parts();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        })
    }
}

/// Dropping it before its end closes the connection.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).and_then(|value| value.to_str().ok())
    }

    pub async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        let frame = timeout(PATIENCE, self.body.frame()).await?;
        let frame = frame.transpose().map_err(io::Error::other)?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    pub async fn try_text(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    pub async fn text(mut self) -> String {
        self.try_text().await.expect("the body is whole")
    }

    pub async fn json(self) -> Value {
        let text = self.text().await;
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("not JSON: {text}"))
    }

    /// The message of an error that must have this status.
    pub async fn error(self, status: u16) -> String {
        let (given, body) = (self.status, self.json().await);
        assert_eq!(
            (given, &body["error"]["code"]),
            (status, &status.into()),
            "{body}"
        );
        body["error"]["message"]
            .as_str()
            .expect("a message")
            .to_owned()
    }
}
