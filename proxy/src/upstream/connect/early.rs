//! Connects to decode while prefill runs, so that the handshake does not delay the first token.
//!
//! Nothing is sent on the connection until its leg is due, so a worker holds nothing for one that is
//! never used.

use std::{convert::Infallible, future::pending, time::Instant};

use futures_util::future::LocalBoxFuture;

use crate::{
    error::LegError,
    upstream::{Connection, pool::MAX_IDLE},
};

pub(crate) enum EarlyConnection {
    /// None was needed, or connecting failed while there was still time to try again.
    Absent,
    Connecting(LocalBoxFuture<'static, Result<Connection, LegError>>),
    Open(Connection, Instant),
}

impl EarlyConnection {
    pub fn opened(connection: Connection) -> Self {
        Self::Open(connection, Instant::now())
    }

    /// Goes on connecting for as long as it is polled.
    pub async fn advance(&mut self) -> Infallible {
        if let Self::Connecting(connecting) = self {
            *self = connecting.await.map_or(Self::Absent, Self::opened);
        }
        pending().await
    }

    /// Returns `None` unless the connection is fit for a leg, or was still being made.
    pub async fn finish(self) -> Option<Result<Connection, LegError>> {
        match self {
            Self::Absent => None,
            Self::Connecting(connecting) => Some(connecting.await),
            Self::Open(mut connection, since) => {
                (since.elapsed() < MAX_IDLE && connection.http.is_quiet()).then_some(Ok(connection))
            }
        }
    }
}
