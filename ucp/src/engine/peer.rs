//! What a worker keeps for another worker: a [`Peer`] for as long as anything refers to it, and a
//! [`Link`] while they are connected. All endpoints to one worker share both.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, Result, error, log};
use uct::{Capabilities, Channel, Header, Mover, Reach};

use super::channel::AnyChannel;
use super::credit::{Allowance, Window};
use super::inbox::Inflow;
use super::outbox::Job;
use super::{Engine, Source};
use crate::address::Address;
use crate::proto::counters::Tally;
use crate::proto::select::Paths;
use crate::stream::Stream;
use crate::wireup::Dial;

/// Names a peer on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub(crate) Key);

#[derive(Default)]
pub struct Peer {
    pub link: Option<Box<Link>>,
    /// What waits to be sent, in order.
    pub queue: VecDeque<Job>,
    /// Its incarnation id, or the ticket of a connection made through a listener. Never zero.
    pub name: u64,
    /// Whether the connection belongs to one pair of endpoints, and ends with either.
    pub paired: bool,
    /// Unknown for a peer that dialled us.
    pub address: Option<Box<Address>>,
    /// This end's socket address, for a connection made through a listener.
    pub local_address: Option<Box<SocketAddr>>,
    pub dial: Option<Box<Dial>>,
    pub failure: Option<Error>,
    /// Whether the failure took data or unconfirmed writes with it.
    pub lost_data: bool,
    /// Movers of a failed link that a device may still be working for.
    pub closing: Vec<Box<dyn Mover>>,
    /// The application's endpoints, and the requests and messages that refer to it.
    pub handles: usize,
    pub uses: usize,
    /// One-sided operations that have been sent and are not over.
    pub one_sided: usize,
    pub newest: crate::rma::Newest,
    /// A failed one-sided operation, for the next flush to report.
    pub refusal: Option<Error>,
    /// Whether it is in the worker's `unflushed`.
    pub unflushed: bool,
    pub stream: Option<Box<Stream>>,
}

pub struct Link {
    pub channel: AnyChannel,
    /// Contiguous host messages shorter than this are eager.
    pub eager_below: usize,
    pub allowance: Allowance,
    pub window: Window,
    /// Whether something was sent or queued since the last pump. It implies `active`.
    pub dirty: bool,
    pub active: bool,
    /// Whether a shortcut has sent since the channel was last flushed. It implies `active` too.
    pub in_burst: bool,
    /// Whether there was traffic since the last sweep.
    pub heard: bool,
    /// Whether the movers need their progress call, and whether they ever have.
    pub moving: bool,
    pub has_moved: bool,
    /// Whether it has said `Bye`, and whether it should once it is idle.
    pub parting: bool,
    pub wants_to_part: bool,
    /// Whether it has said `Gone`.
    pub gone: bool,
    /// Whether the last pump ended for want of room, or to wait for a device.
    pub full: bool,
    pub stalled: bool,
    pub kernel: bool,
    pub multiplexed: bool,
    pub myself: bool,
    /// The numbers of the last frame that the channel held, and of the last that has left.
    pub held: u64,
    pub left: u64,
    /// Requests that are over once the frame with that number has left.
    pub leaving: VecDeque<(u64, Key)>,
    /// Likewise, sends that then need their staging memory no more, though they wait for an answer.
    pub staged: VecDeque<(u64, Key)>,
    /// Frames that found the channel full. They go before everything else.
    pub control: VecDeque<(Header, Vec<u8>)>,
    /// Sends whose data was pulled, and receives that a mover could finish if the sender stalls.
    pub pushes: VecDeque<Key>,
    pub pulls: VecDeque<Key>,
    pub silent_since: Option<Instant>,
    pub inflow: Option<Inflow>,
    pub remote_memory: crate::rma::Ledger,
    /// In the order of `paths.movers`, which is the peer's order too.
    pub movers: Vec<Option<Box<dyn Mover>>>,
    pub paths: Arc<Paths>,
    pub tally: Tally,
    /// Why a mover last passed a message up.
    pub fallback: Option<Error>,
    /// A failure found where the link could not be taken down.
    pub broken: Option<Error>,
    /// Tells this link from the peer's earlier ones.
    pub epoch: u32,
    pub trim_at: Option<Instant>,
    pub move_at: Option<Instant>,
}

impl Peer {
    /// How messages refer to it.
    pub fn label(&self) -> String {
        let socket = self
            .address
            .iter()
            .flat_map(|address| &address.sockets)
            .find(|s| !s.ip().is_loopback());
        let place = socket.map(|socket| format!(" at {}", socket.ip())).unwrap_or_default();
        format!("peer {:016x}{place}", self.name)
    }
}

impl Link {
    /// The descriptor that a frame announced. Without a number left for it, another path must do.
    pub fn take_descriptor(&mut self) -> Result<Option<OwnedFd>> {
        match self.channel.take_descriptor() {
            Err(error) if error.kind() == ErrorKind::OutOfResources => {
                log!(Warn, "a slower path is taken: {error}");
                self.fallback = Some(error);
                Ok(None)
            }
            taken => taken.map(Some),
        }
    }
}

impl Engine {
    /// A handle on the peer at `address`. Nothing is opened until it is used.
    pub fn endpoint(&mut self, address: &Address) -> Result<PeerId> {
        self.context.check_fork()?;
        self.check_routes(address)?;
        let known = self.by_name.get(&address.id).copied();
        // A peer whose failure the application could see gets a fresh try.
        let usable =
            |peer: &Peer| peer.failure.is_none() || (peer.handles == 0 && peer.stream.is_some());
        let id = known
            .filter(|id| usable(&self.peers[id.0]))
            .unwrap_or_else(|| self.add_peer(address.id));
        let peer = &mut self.peers[id.0];
        peer.address.get_or_insert_with(|| Box::new(address.clone()));
        peer.handles += 1;
        Ok(id)
    }

    pub fn add_peer(&mut self, name: u64) -> PeerId {
        let id = PeerId(self.peers.insert(Peer { name, ..Peer::default() }));
        if let Some(replaced) = self.by_name.insert(name, id) {
            if self.peers[replaced.0].handles == 0 {
                self.discard_stream(replaced);
            }
            self.in_review.push(replaced);
        }
        id
    }

    /// The peer, or why nothing can be started on it.
    pub fn live(&mut self, peer: PeerId) -> Result<&mut Peer> {
        let closed = || {
            self.context.check_fork().err().unwrap_or(error!(PeerLost, "the endpoint is closed"))
        };
        let peer = self.peers.get_mut(peer.0).ok_or_else(closed)?;
        peer.failure.clone().map_or(Ok(peer), Err)
    }

    pub fn unuse(&mut self, id: PeerId) {
        // A child that was forked in a handler may have lost its peers meanwhile.
        let Some(peer) = self.peers.get_mut(id.0) else { return };
        peer.uses -= 1;
        if peer.uses == 0
            && peer.handles == 0
            && peer.link.as_ref().is_none_or(|link| link.wants_to_part)
        {
            self.in_review.push(id);
        }
    }

    /// Starts to use `channel`, with those `movers` of `paths` that opened.
    pub fn open_link(
        &mut self,
        id: PeerId,
        channel: Box<dyn Channel>,
        paths: Arc<Paths>,
        movers: Vec<Option<Box<dyn Mover>>>,
    ) -> Result<()> {
        let kernel = paths.channel.capabilities.contains(Capabilities::KERNEL);
        if let Some(descriptor) = channel.descriptor() {
            self.poller.watch(descriptor, Source::Link.token(id.0), kernel)?;
        }
        self.links_opened += 1;
        self.kernel_links += usize::from(kernel);
        let peer = &mut self.peers[id.0];
        log!(Info, "connected to {} over {paths}", peer.label());
        peer.dial = None;
        peer.link = Some(Box::new(Link {
            channel: channel.into(),
            eager_below: paths.eager_below,
            allowance: Allowance::default(),
            window: Window::default(),
            dirty: false,
            active: false,
            in_burst: false,
            heard: true,
            moving: false,
            has_moved: false,
            parting: false,
            // An endpoint may have been closed while its sends waited for the connection.
            wants_to_part: peer.handles == 0 && (peer.paired || peer.address.is_some()),
            gone: false,
            full: false,
            stalled: false,
            kernel,
            multiplexed: paths.channel.capabilities.contains(Capabilities::MULTIPLEXED),
            myself: paths.channel.reach == Reach::Worker,
            held: 0,
            left: 0,
            leaving: VecDeque::new(),
            staged: VecDeque::new(),
            control: VecDeque::new(),
            pushes: VecDeque::new(),
            pulls: VecDeque::new(),
            silent_since: None,
            inflow: None,
            remote_memory: Default::default(),
            movers,
            tally: Tally::new(&paths),
            paths,
            fallback: None,
            broken: None,
            epoch: self.links_opened,
            trim_at: None,
            move_at: None,
        }));
        self.touch(id);
        Ok(())
    }

    /// Has the next progress call pump and poll the link.
    #[inline]
    pub fn touch(&mut self, id: PeerId) {
        let Some(link) = self.link(id) else { return };
        (link.dirty, link.heard) = (true, true);
        if !link.active {
            self.activate(id);
        }
    }
}
