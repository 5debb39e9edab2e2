//! One worker's state, and the machinery that every protocol shares.
//!
//! The [`Engine`] is only ever touched under the worker's lock, by its owner or by the service
//! thread. It runs no application code but `Pack`, and that only for the owner: whatever else the
//! application must hear of waits in `received` and `due`.

mod channel;
mod close;
mod completion;
pub mod credit;
mod fork;
mod group;
pub mod inbox;
mod multiplexed;
pub mod outbox;
pub mod peer;
mod progress;
mod received;
pub mod request;
mod serve;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::os::{self, Alarm, Poller};
use ucs::slab::{Key, Slab};
use ucs::{Result, Settings};
use uct::{Device, Report};

pub use self::completion::{Completion, Outcome};
use self::inbox::Message;
pub use self::peer::PeerId;
pub use self::received::Received;
pub use self::request::RequestId;
pub use self::serve::BATCH;
use crate::active::{Arrival, Handlers, Short};
use crate::context::Shared;
use crate::proto::counters::Counters;
use crate::proto::trial::Trial;
use crate::tag::matcher::{Posted, Unexpected};
use crate::wireup::{ConnectionRequest, Wiring};

/// Something for the owner to pass on to the application.
pub enum Event {
    Completed(Key),
    Active(Arrival),
    Short(Short),
    Knock(Key, Box<ConnectionRequest>),
}

/// What to do at a set time. The numbers are slab keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Request(u64),
    Close(u64),
    Dial(u64),
    Strangers,
    Accept(u64),
    Trim(u64),
    Mover(u64),
    Sweep,
    Drain,
}

/// What a descriptor in the worker's poller stands for.
#[derive(Clone, Copy)]
pub enum Source {
    Link,
    Handshake,
    Listener,
    Waker,
    Alarm,
    Interface,
}

impl Source {
    const ALL: [Self; 6] =
        [Self::Link, Self::Handshake, Self::Listener, Self::Waker, Self::Alarm, Self::Interface];
    /// No slab comes near 2^29 slots, so these bits of a key are free.
    const SHIFT: u32 = 29;

    pub fn token(self, key: Key) -> u64 {
        key.to_bits() | (self as u64) << Self::SHIFT
    }

    fn of(token: u64) -> (Self, Key) {
        let source = Self::ALL[(token >> Self::SHIFT & 7) as usize];
        (source, Key::from_bits(token & !(7 << Self::SHIFT)))
    }
}

pub struct Engine {
    pub requests: Slab<request::Request>,
    pub peers: Slab<peer::Peer>,
    pub posted: Posted<crate::tag::Receive>,
    pub unexpected: Unexpected<Message>,
    pub due: VecDeque<Event>,
    pub received: received::ReceivedQueue,
    /// The request whose starting call has not returned yet.
    pub starting: Option<Key>,
    /// Whether the lock is the owner's, and not the service thread's.
    pub is_owner: bool,
    pub device: Option<Arc<dyn Device>>,
    /// The peers whose channels are polled. The others ring when they have something.
    pub active: Vec<PeerId>,
    /// Requests that wait for a device.
    pub waiting: Vec<Key>,
    /// Peers that may have nothing left to keep them, or whose movers are closing.
    pub in_review: Vec<PeerId>,
    /// Peers that a flush or a fence of the whole worker may have to wait for.
    pub unflushed: FxHashSet<PeerId>,
    pub by_name: FxHashMap<u64, PeerId>,
    pub pool: credit::Pool,
    pub handlers: Handlers,
    pub wiring: Wiring,
    pub interfaces: crate::lanes::Interfaces,
    pub counters: Counters,
    /// How many messages have been kept for a later receive.
    pub arrivals: u64,
    /// How many sends wait for their receivers, which tells whether this processor is busy sending.
    pub offers: usize,
    pub trial: Trial,
    /// Whether running out of credit has been logged.
    pub throttled: bool,
    /// Hears of each peer's failure, and whether the application expects it or will hear of it.
    pub on_failure: fn(&ucs::Error, bool),
    pub links_opened: u32,
    pub kernel_links: usize,
    pub reports: Vec<Report>,
    pub timers: BTreeSet<(Instant, Timer)>,
    pub poller: Arc<Poller>,
    pub waker: Waker,
    pub context: Arc<Shared>,
    pub pace: progress::Pace,
    draining: Vec<close::Draining>,
    wake_event: Arc<os::Event>,
    alarm: Alarm,
}

impl Engine {
    pub fn new(context: Arc<Shared>, poller: Arc<Poller>) -> Result<Self> {
        let (wake_event, alarm) = (Arc::new(os::Event::new()?), Alarm::new()?);
        poller.watch(&*wake_event, Source::Waker.token(Key::from_bits(1)), false)?;
        poller.watch(&alarm, Source::Alarm.token(Key::from_bits(1)), false)?;
        let wiring = Wiring::new(&context, &poller)?;
        Ok(Self::assemble(context, poller, wake_event, alarm, wiring))
    }

    fn assemble(
        context: Arc<Shared>,
        poller: Arc<Poller>,
        wake_event: Arc<os::Event>,
        alarm: Alarm,
        wiring: Wiring,
    ) -> Self {
        Self {
            requests: Slab::default(),
            peers: Slab::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            due: VecDeque::new(),
            received: Default::default(),
            starting: None,
            is_owner: true,
            device: context.device.clone(),
            active: Vec::new(),
            waiting: Vec::new(),
            in_review: Vec::new(),
            unflushed: FxHashSet::default(),
            by_name: FxHashMap::default(),
            pool: credit::Pool::new(context.settings.unexpected_memory.0),
            handlers: Handlers::default(),
            wiring,
            interfaces: crate::lanes::Interfaces::new(
                poller.clone(),
                Source::Interface.token(Key::from_bits(1)),
            ),
            counters: Counters::default(),
            arrivals: 0,
            offers: 0,
            trial: Trial::default(),
            throttled: false,
            on_failure: |failure, _| ucs::log!(Debug, "{failure}"),
            links_opened: 0,
            kernel_links: 0,
            reports: Vec::new(),
            timers: BTreeSet::new(),
            poller,
            waker: wake_event.clone().into(),
            context,
            pace: progress::Pace::default(),
            draining: Vec::new(),
            wake_event,
            alarm,
        }
    }

    /// How many things the owner has to pass on.
    #[inline(always)]
    pub fn news(&self) -> usize {
        self.received.len() + self.due.len()
    }

    pub fn settings(&self) -> &Settings {
        &self.context.settings
    }

    /// The open link to `peer`, if there is one.
    #[inline(always)]
    pub fn link(&mut self, peer: PeerId) -> Option<&mut peer::Link> {
        self.peers.get_mut(peer.0)?.link.as_deref_mut()
    }
}
