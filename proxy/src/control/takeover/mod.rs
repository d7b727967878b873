//! Passes the ports from a running process to its successor, so that an upgrade refuses no client.
//!
//! Whoever listens on the takeover socket owns the ports. It is an abstract Unix socket named after
//! the client address, so it is shared exactly where the ports are, and a crash leaves nothing.

mod message;

use std::{
    io,
    net::SocketAddr,
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{self, SocketAddr as UnixAddress},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    net::{UnixListener, UnixStream},
    time::sleep,
};
use tracing::warn;

pub(crate) use self::message::Channel;
use self::message::{Offer, Request, Switched, VERSION};
use crate::{fleet::FleetRecord, kernel::XdpLink};

/// The most earlier owners that can wait for this one to end. Past this the oldest is disconnected,
/// and connects again.
const MAX_STANDING_BY: usize = 64;
const RETRY_PAUSE: Duration = Duration::from_millis(10);

fn address(clients: SocketAddr) -> io::Result<UnixAddress> {
    UnixAddress::from_abstract_name(format!("pdproxy/takeover/{clients}"))
}

/// Fails rather than waits if the listener's queue is full.
pub(crate) fn connect(address: &UnixAddress) -> io::Result<UnixStream> {
    let name = rustix::net::SocketAddrUnix::new_abstract_name(
        address.as_abstract_name().unwrap_or_default(),
    )?;
    let socket = socket2::Socket::new(
        socket2::Domain::UNIX,
        socket2::Type::STREAM.nonblocking(),
        None,
    )?;
    rustix::net::connect(&socket, &name)?;
    UnixStream::from_std(std::os::fd::OwnedFd::from(socket).into())
}

pub(crate) fn listen(listener: net::UnixListener) -> io::Result<UnixListener> {
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Whether a pdproxy owns this client address.
pub(crate) fn has_owner(clients: SocketAddr) -> bool {
    address(clients).is_ok_and(|address| net::UnixListener::bind_addr(&address).is_err())
}

/// The takeover socket. Holding it makes this process the owner of the ports.
pub(crate) struct PortOwnership {
    listener: UnixListener,
    /// Connections to earlier owners that are still running. When these close, one of those
    /// processes takes the ports back.
    standing_by: Vec<Channel>,
}

/// What an owner gives its successor.
#[derive(Default)]
pub(crate) struct TakeoverState {
    pub fleet: FleetRecord,
    pub addresses: Vec<SocketAddr>,
    pub xdp: Option<XdpLink>,
}

pub(crate) struct Successor {
    pub channel: Channel,
    pub steers: bool,
}

impl PortOwnership {
    /// Fails with `AddrInUse` if another process owns the ports.
    pub fn claim(clients: SocketAddr) -> io::Result<Self> {
        let listener = listen(net::UnixListener::bind_addr(&address(clients)?)?)?;
        Ok(Self {
            listener,
            standing_by: Vec::new(),
        })
    }

    /// Asks the current owner for the ports, or returns `None` if there is no owner. The owner goes
    /// on serving until [`Self::announce_switch`] is called.
    pub async fn inherit(clients: SocketAddr) -> Result<Option<(Self, TakeoverState)>> {
        let mut channel = match connect(&address(clients)?) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
            connected => Channel::new(connected?)?,
        };
        channel.send(&Request::TakeOver, &[]).await?;
        let (offer, descriptors): (Offer, _) = channel.receive().await?;
        ensure!(
            offer.version <= VERSION,
            "the running pdproxy is too new (takeover protocol {})",
            offer.version
        );
        let mut descriptors = descriptors.into_iter();
        let listener = listen(
            descriptors
                .next()
                .context("the takeover socket was not passed")?
                .into(),
        )?;
        let xdp = offer
            .xdp_interface
            .zip(descriptors.next())
            .map(|(interface, descriptor)| XdpLink {
                interface,
                descriptor,
            });
        let state = TakeoverState {
            fleet: offer.fleet,
            addresses: offer.addresses,
            xdp,
        };
        Ok(Some((
            Self {
                listener,
                standing_by: vec![channel],
            },
            state,
        )))
    }

    /// Checks that the takeover still stands. A predecessor that has hung up has either died, or
    /// stopped waiting and kept the ports.
    pub fn confirm(self, clients: SocketAddr) -> Result<Self> {
        if self.standing_by.iter().all(Channel::is_open) {
            return Ok(self);
        }
        drop(self);
        Self::claim(clients)
            .context("the running pdproxy gave up waiting for this one, and keeps the ports")
    }

    /// Tells the predecessor, if there is one, that this process is serving and that it can drain.
    pub async fn announce_switch(&mut self, steers: bool) {
        for predecessor in &mut self.standing_by {
            let _ = predecessor.send(&Switched { steers }, &[]).await;
        }
    }

    /// Whether an earlier owner would take the ports back.
    pub fn has_standby(&self) -> bool {
        self.standing_by.iter().any(Channel::is_open)
    }

    /// Waits for a process that wants to take over.
    pub async fn next_takeover_request(&mut self) -> Channel {
        loop {
            match self.next_request().await {
                Ok((Request::TakeOver, channel)) => return channel,
                Ok((Request::StandBy, channel)) => {
                    self.standing_by.retain(Channel::is_open);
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

    async fn next_request(&self) -> Result<(Request, Channel)> {
        let mut channel = Channel::new(self.listener.accept().await?.0)?;
        Ok((channel.receive().await?.0, channel))
    }

    /// Sends this process's state to a would-be successor. Succeeds once the successor is serving.
    pub async fn offer(&self, mut channel: Channel, state: TakeoverState) -> Result<Successor> {
        let TakeoverState {
            fleet,
            addresses,
            xdp,
        } = state;
        let offer = Offer {
            version: VERSION,
            fleet,
            addresses,
            xdp_interface: xdp.as_ref().map(|link| link.interface),
        };
        let link = xdp.as_ref().map(|link| link.descriptor.as_fd());
        let descriptors: Vec<_> = [self.listener.as_fd()].into_iter().chain(link).collect();
        channel.send(&offer, &descriptors).await?;
        let (Switched { steers }, _) = channel.receive().await?;
        Ok(Successor { channel, steers })
    }

    /// Waits until the current owner gives up the ports. Then claims them, or connects to the
    /// process that got them.
    pub async fn wait_for_release(clients: SocketAddr, mut owner: Channel) -> TakeoverOutcome {
        owner.closed().await;
        loop {
            if let Ok(ownership) = Self::claim(clients) {
                return TakeoverOutcome::Reclaimed(ownership);
            }
            sleep(RETRY_PAUSE).await;
            let stand_by = async {
                let mut channel = Channel::new(connect(&address(clients)?)?)?;
                channel.send(&Request::StandBy, &[]).await.map(|()| channel)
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
