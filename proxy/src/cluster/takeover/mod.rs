//! Passes the ports from a running process to its successor, so that an upgrade refuses no client.
//!
//! Whoever listens on the takeover sockets owns the ports. A successor is handed the sockets
//! themselves, so that no third process can claim one in between.

mod message;
mod names;
mod siblings;

use std::{
    fs::File,
    io,
    net::SocketAddr,
    os::{
        fd::{AsFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{self, SocketAddr as UnixAddress},
    },
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::{pending, select_all};
use rustix::net::SocketAddrUnix;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{UnixListener, UnixStream},
    time::sleep,
};
use tracing::warn;

use self::{
    message::{Channel, Offer, Opening, Question, Switched, VERSION},
    names::SocketName,
};
pub(crate) use self::{
    names::{Daemon, Identity},
    siblings::Siblings,
};
use super::record::FleetRecord;
use crate::{kernel::XdpLink, routing::RouterRecord};

/// The most earlier owners that can wait for this one to end. Past this the oldest is disconnected,
/// and connects again.
const MAX_STANDING_BY: usize = 64;
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Fails rather than waits if the listener's queue is full.
pub(crate) fn connect(address: &UnixAddress) -> io::Result<UnixStream> {
    let name = SocketAddrUnix::new_abstract_name(address.as_abstract_name().unwrap_or_default())?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    rustix::net::connect(&socket, &name)?;
    UnixStream::from_std(OwnedFd::from(socket).into())
}

pub(crate) fn listen(listener: net::UnixListener) -> io::Result<UnixListener> {
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Connects to whoever holds one of these names, or returns `None` if nobody does.
fn connect_to_owner(identity: &Identity) -> Result<Option<Channel>> {
    for name in identity.socket_names() {
        match connect(&name.address()?) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            connected => return Channel::new(connected?).map(Some),
        }
    }
    Ok(None)
}

/// Whether a pdproxy owns this client address.
pub(crate) fn has_owner(clients: SocketAddr) -> bool {
    let address = SocketName::Clients(clients).address();
    address.is_ok_and(|address| net::UnixListener::bind_addr(&address).is_err())
}

/// The takeover sockets. Holding them makes this process the owner of the ports.
pub(crate) struct PortOwnership {
    identity: Identity,
    sockets: Vec<(SocketName, UnixListener)>,
    /// Connections to earlier owners that are still running. When these close, one of those
    /// processes takes the ports back.
    standing_by: Vec<Channel>,
}

/// A process that has connected to one of the takeover sockets.
pub(crate) struct Requester {
    channel: Channel,
    socket: SocketName,
}

/// What an owner gives its successor.
#[derive(Default)]
pub(crate) struct TakeoverState {
    pub fleet: FleetRecord,
    pub addresses: Vec<SocketAddr>,
    pub xdp: Option<XdpLink>,
    pub is_ready: bool,
    pub siblings: Vec<u64>,
}

pub(crate) struct Successor {
    pub channel: Channel,
    /// Whether the successor gets every new connection on our main client address.
    pub steers: bool,
    pub clients: Vec<SocketAddr>,
    pub instance: Option<String>,
    pub sibling: u64,
}

impl PortOwnership {
    /// Fails if another process owns any of the ports.
    pub fn claim(identity: &Identity) -> Result<Self> {
        Self::claim_with(identity, Vec::new())
    }

    /// Keeps those of a predecessor's sockets that have one of our names, and binds the other names.
    fn claim_with(identity: &Identity, inherited: Vec<OwnedFd>) -> Result<Self> {
        let mut inherited: Vec<_> = inherited.into_iter().map(net::UnixListener::from).collect();
        let mut sockets = Vec::new();
        for name in identity.socket_names() {
            let address = name.address()?;
            let has_name = |socket: &mut net::UnixListener| {
                let bound = socket.local_addr();
                bound.is_ok_and(|bound| bound.as_abstract_name() == address.as_abstract_name())
            };
            let socket = match inherited.extract_if(.., has_name).next() {
                Some(socket) => socket,
                None => net::UnixListener::bind_addr(&address).with_context(|| name.conflict())?,
            };
            sockets.push((name, listen(socket)?));
        }
        Ok(Self {
            identity: identity.clone(),
            sockets,
            standing_by: Vec::new(),
        })
    }

    /// Asks the current owner for the ports, or returns `None` if there is no owner. The owner goes
    /// on serving until [`Self::announce_switch`] is called.
    pub async fn inherit(identity: &Identity) -> Result<Option<(Self, TakeoverState)>> {
        let Some(mut channel) = connect_to_owner(identity)? else {
            return Ok(None);
        };
        channel.send(&Opening::TakeOver, &[]).await?;
        let (offer, mut descriptors): (Offer, _) = channel.receive().await?;
        ensure!(
            offer.version <= VERSION,
            "the running pdproxy is too new (takeover protocol {})",
            offer.version
        );
        if let Some((theirs, ours)) = offer.fleet_name.as_deref().zip(identity.fleet()) {
            ensure!(
                theirs == ours,
                "the running pdproxy is in the fleet {theirs}, not {ours}: give each fleet its own ports"
            );
        }
        ensure!(
            !descriptors.is_empty(),
            "the takeover socket was not passed"
        );
        let interface = offer.xdp_interface.filter(|_| descriptors.len() > 1);
        let xdp = interface.map(|interface| XdpLink {
            interface,
            descriptor: descriptors.remove(1),
        });
        let mut ownership = Self::claim_with(identity, descriptors)?;
        ownership.standing_by.push(channel);
        let state = TakeoverState {
            is_ready: offer.ready,
            fleet: offer.fleet,
            addresses: offer.addresses,
            siblings: offer.siblings,
            xdp,
        };
        Ok(Some((ownership, state)))
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Asks the predecessor for its prefix index, its sessions and its tenants' totals, if there is a predecessor.
    pub async fn inherit_router(&mut self) -> Result<Option<(RouterRecord, Option<OwnedFd>)>> {
        let [predecessor] = &mut self.standing_by[..] else {
            return Ok(None);
        };
        predecessor.send(&Question::RouterRecord, &[]).await?;
        let (record, mut descriptors) = predecessor.receive().await?;
        Ok(Some((record, descriptors.pop())))
    }

    /// Checks that the takeover still stands. A predecessor that has hung up has either died, or
    /// stopped waiting and kept the ports.
    pub fn confirm(self) -> Result<Self> {
        if self.standing_by.iter().all(Channel::is_open) {
            return Ok(self);
        }
        drop(self.sockets);
        Self::claim(&self.identity)
            .context("the running pdproxy gave up waiting for this one, and keeps the ports")
    }

    /// Tells the predecessor, if there is one, that this process is serving and that it can drain.
    /// `steers` is whether we get every new connection on the predecessor's main client address.
    pub async fn announce_switch(&mut self, steers: bool, instance: Option<String>, sibling: u64) {
        let switched = Switched {
            steers,
            clients: self.identity.clients.clone(),
            instance,
            sibling,
        };
        for predecessor in &mut self.standing_by {
            let _ = predecessor.send(&switched, &[]).await;
        }
    }

    /// Whether an earlier owner would take the ports back.
    pub fn has_standby(&self) -> bool {
        self.standing_by.iter().any(Channel::is_open)
    }

    /// Waits for a process that wants to take over.
    pub async fn next_takeover_request(&mut self) -> Requester {
        if self.sockets.is_empty() {
            return pending().await;
        }
        loop {
            match self.next_request().await {
                Ok((Opening::TakeOver, requester)) => return requester,
                Ok((Opening::StandBy, Requester { channel, .. })) => {
                    if self.standing_by.len() == MAX_STANDING_BY {
                        self.standing_by.remove(0);
                    }
                    self.standing_by.push(channel);
                }
                Err(error) => {
                    warn!("refused a takeover: {error:#}");
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Meanwhile, it closes the connections to earlier owners that have exited.
    async fn next_request(&mut self) -> Result<(Opening, Requester)> {
        let (accepted, index) = loop {
            let sockets = self.sockets.iter();
            let accepts = sockets.map(|(_, socket)| Box::pin(socket.accept()));
            let channels = self.standing_by.iter_mut();
            let closes = channels.map(|channel| Box::pin(channel.closed()));
            let first_close = async {
                match closes.len() {
                    0 => pending().await,
                    _ => select_all(closes).await.1,
                }
            };
            let closed = tokio::select! {
                (accepted, index, _) = select_all(accepts) => break (accepted, index),
                closed = first_close => closed,
            };
            self.standing_by.remove(closed);
        };
        let (mut channel, socket) = (Channel::new(accepted?.0)?, self.sockets[index].0);
        Ok((channel.receive().await?.0, Requester { channel, socket }))
    }

    /// Sends this process's state to a would-be successor. Succeeds once the successor is serving.
    pub async fn offer(
        &self,
        requester: Requester,
        state: TakeoverState,
        router_record: impl Fn() -> (RouterRecord, Option<Arc<File>>),
    ) -> Result<Successor> {
        let offer = Offer {
            version: VERSION,
            fleet: state.fleet,
            addresses: state.addresses,
            xdp_interface: state.xdp.as_ref().map(|link| link.interface),
            fleet_name: self.identity.fleet().map(str::to_owned),
            ready: state.is_ready,
            has_router_record: true,
            siblings: state.siblings,
        };
        let link = state.xdp.as_ref().map(|link| link.descriptor.as_fd());
        let sockets = self.sockets.iter();
        let (used, others): (Vec<_>, Vec<_>) =
            sockets.partition(|(name, _)| *name == requester.socket);
        let [used, others] =
            [used, others].map(|sockets| sockets.into_iter().map(|(_, socket)| socket.as_fd()));
        let descriptors: Vec<_> = used.chain(link).chain(others).collect();
        let mut channel = requester.channel;
        channel.send(&offer, &descriptors).await?;
        let (Question::RouterRecord, _) = channel.receive().await?;
        let (record, totals) = router_record();
        channel
            .send(&record, totals.as_ref().map(AsFd::as_fd).as_slice())
            .await?;
        let (switched, _) = channel.receive::<Switched>().await?;
        Ok(Successor {
            channel,
            steers: switched.steers && switched.clients.first() == self.identity.clients.first(),
            clients: switched.clients,
            instance: switched.instance,
            sibling: switched.sibling,
        })
    }

    /// Waits until the current owner gives up the ports. Then claims them, or connects to the
    /// process that got them.
    pub async fn wait_for_release(identity: &Identity, mut owner: Channel) -> TakeoverOutcome {
        owner.closed().await;
        loop {
            if let Ok(ownership) = Self::claim(identity) {
                return TakeoverOutcome::Reclaimed(ownership);
            }
            sleep(RETRY_PAUSE).await;
            let stand_by = async {
                let mut channel = connect_to_owner(identity)?.context("no owner")?;
                channel.send(&Opening::StandBy, &[]).await.map(|()| channel)
            };
            if let Ok(channel) = stand_by.await {
                return TakeoverOutcome::PassedOn(channel);
            }
        }
    }
}

pub(crate) enum TakeoverOutcome {
    Reclaimed(PortOwnership),
    /// Another process owns the ports now, and this is a connection to it.
    PassedOn(Channel),
}
