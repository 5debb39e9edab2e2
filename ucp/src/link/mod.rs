//! An open path to one peer: its channel and movers, and the credit in each direction.
//!
//! A link knows nothing of what its frames mean. Every protocol is given it, with the requests.

mod allowance;
mod budget;
mod channel;
mod credit;
mod flow;
mod interfaces;
mod movers;
mod offers;
mod send;
mod wait;

use std::cell::Cell;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use ucs::slab::Key;
use ucs::{Error, Result};
use uct::{Capabilities, Header, Mover, Reach, Watch};

pub use self::budget::Budget;
pub use self::channel::AnyChannel;
pub use self::credit::{Need, cost};
pub use self::flow::{Credit, Flow};
pub use self::interfaces::{Interfaces, Lanes};
use self::movers::Movers;
use self::offers::Offers;
pub use self::wait::Asked;
use self::wait::Wait;
use crate::data::Bytes;
use crate::reactor::{Reactor, SWEEP, Source, Timer};
use crate::request::Requests;
use crate::select::{Paths, Tally};
use crate::stamp::Stamp;
use crate::wire::{Kind, Piece, header};

bitflags::bitflags! {
    /// Why a link's turn is more than a poll.
    #[derive(Clone, Copy)]
    struct PendingWork: u8 {
        /// Something was sent or queued since the last pump.
        const PUMP = 1;
        /// The movers need their progress call.
        const MOVE = 1 << 1;
        /// A handler has the last frame, so the channel must not be read.
        const LENT = 1 << 2;
    }
}

/// Who is at the other end.
pub struct LinkPeer {
    pub connection: Key,
    pub name: NonZeroU64,
    pub label: String,
    /// Tells this link from the connection's earlier ones.
    pub epoch: u32,
}

pub struct Link {
    channel: AnyChannel,
    /// A message shorter than this may go at once. It is zero whenever anything is in the way.
    open_below: usize,
    /// The same when nothing is. Longer ones may be eager too, once the channel has been asked.
    eager_below: Cell<usize>,
    flow: Flow,
    pending: PendingWork,
    /// Counts the frames that have come.
    received: u32,
    peer: LinkPeer,
    tally: Tally,
    is_polled: bool,
    /// Whether it was touched since the last sweep, and its counts of frames at that sweep.
    touched: bool,
    swept: (u32, u64),
    /// Whether the last pump ended for want of room.
    is_full: bool,
    /// Whether nothing has gone since it began to wait for room.
    is_stalled: bool,
    /// The numbers of the last frame that the channel held, and of the last that has left.
    held: u64,
    left: u64,
    /// Transfers that are over once the frame with that number has left.
    leaving: VecDeque<(u64, Key)>,
    /// Frames that found the channel full. They go before everything else.
    control: VecDeque<(Header, Vec<u8>)>,
    movers: Movers,
    offers: Offers,
    paths: Arc<Paths>,
    /// A failure found where the link could not be taken down.
    broken: Option<Error>,
    is_trimmed: bool,
    wait: Wait,
    /// Whether it has work that must go on if the owner leaves.
    has_need: bool,
}

/// What is left of a link that has been taken down.
pub struct Remains {
    pub channel: AnyChannel,
    /// Whether the channel may still read a transfer's buffer, so that it must not be kept.
    pub holds_frames: bool,
    pub movers: Vec<Box<dyn Mover>>,
    pub tally: Tally,
}

impl Link {
    pub fn open(
        peer: LinkPeer,
        Lanes { channel, paths, movers }: Lanes,
        budget: Arc<Budget>,
        reactor: &mut Reactor,
    ) -> Result<Self> {
        let is_kernel = paths.channel.capabilities.contains(Capabilities::KERNEL);
        if let Some(descriptor) = channel.descriptor() {
            reactor.watch(descriptor, (Source::Link, peer.connection), is_kernel)?;
        }
        reactor.count_kernel_links(is_kernel.into());
        Ok(Self {
            channel: channel.into(),
            open_below: 0,
            eager_below: paths.crowded_below.into(),
            flow: Flow::new(budget),
            wait: Wait::new(peer.connection),
            pending: PendingWork::PUMP,
            received: 0,
            peer,
            tally: Tally::new(&paths),
            is_polled: false,
            touched: true,
            swept: (0, 0),
            is_full: false,
            is_stalled: false,
            held: 0,
            left: 0,
            leaving: VecDeque::new(),
            control: VecDeque::new(),
            movers: Movers::new(movers),
            offers: Offers::default(),
            paths,
            broken: None,
            is_trimmed: false,
            has_need: false,
        })
    }

    pub fn take_down(mut self, reactor: &mut Reactor) -> Remains {
        reactor.note_need(&mut self.has_need, false);
        self.channel.descriptor().into_iter().for_each(|descriptor| reactor.forget(descriptor));
        reactor.stop_polling(self.connection());
        reactor.count_kernel_links(-isize::from(self.has(Capabilities::KERNEL)));
        // Taking a connection out of the polled ones may have made the current round skip another.
        reactor.look_soon();
        self.flow.close();
        let holds_frames = self.holds_frames();
        Remains {
            channel: self.channel,
            holds_frames,
            movers: self.movers.into_ends(),
            tally: self.tally,
        }
    }

    #[inline(always)]
    pub fn connection(&self) -> Key {
        self.peer.connection
    }

    #[inline(always)]
    pub fn peer(&self) -> &LinkPeer {
        &self.peer
    }

    pub fn paths(&self) -> &Arc<Paths> {
        &self.paths
    }

    pub fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    /// Whether its channel has `capability`.
    pub fn has(&self, capability: Capabilities) -> bool {
        self.paths.channel.capabilities.contains(capability)
    }

    /// Whether its channel's calls are compiled in.
    #[inline(always)]
    pub fn is_quickest(&self) -> bool {
        matches!(self.channel, AnyChannel::Quickest(_))
    }

    pub fn is_myself(&self) -> bool {
        self.paths.channel.reach == Reach::Worker
    }

    /// Whether it leads to its own worker, and holds frames that can be read.
    pub fn has_own_frames(&mut self) -> bool {
        self.is_myself() && !self.is_lent() && !self.channel.arm(false)
    }

    /// The next frame or piece. Its bytes are not used after the next call of this or of [`Link::rest`].
    #[inline(always)]
    pub fn receive<'a>(&mut self) -> Result<Option<Piece<'a>>> {
        let piece = self.channel.receive()?;
        self.received = self.received.wrapping_add(piece.is_some().into());
        Ok(piece)
    }

    /// The same, if it can be told with no call.
    #[inline(always)]
    pub fn glance<'a>(&mut self) -> Poll<Option<Piece<'a>>> {
        let seen = self.channel.glance();
        if let Poll::Ready(Some(_)) = seen {
            self.received = self.received.wrapping_add(1);
        }
        seen
    }

    /// What tells when it next needs a turn, if a word of memory can.
    pub fn watch(&self) -> Option<Watch> {
        self.channel.watch().filter(|_| !self.has_work())
    }

    /// A number that changes with each frame received.
    pub fn received(&self) -> u32 {
        self.received
    }

    /// Stores a piece for the receive `id`. `more` bytes of the same frame follow.
    pub fn fill(&mut self, requests: &mut Requests, id: Key, piece: Bytes, more: usize) {
        requests.fill(id, (piece, more), &mut *self.channel);
    }

    /// Keeps the last frame readable for a handler, or ends that.
    #[inline(always)]
    pub fn set_lent(&mut self, is_lent: bool) {
        self.pending.set(PendingWork::LENT, is_lent);
    }

    #[inline(always)]
    pub fn is_lent(&self) -> bool {
        self.pending.contains(PendingWork::LENT)
    }

    #[inline(always)]
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// Works on its credit, and sends the frame that this leaves.
    pub fn with_flow<T>(&mut self, work: impl FnOnce(&mut Flow, &LinkPeer) -> T) -> T {
        let result = work(&mut self.flow, &self.peer);
        self.flow.take_frame().into_iter().for_each(|frame| self.control(frame, &[]));
        result
    }

    /// Takes the credit for an eager message that has come.
    #[inline(always)]
    pub fn admit(&mut self, cost: usize) -> Result<()> {
        if self.flow.admit(cost)? {
            // Credit goes back in the next turn, so that it does not hold up a reply.
            self.pending |= PendingWork::PUMP;
        }
        Ok(())
    }

    /// An admitted message has to be kept.
    #[inline]
    pub fn hold_credit(&mut self, cost: usize) {
        self.flow.hold(cost);
    }

    #[inline]
    pub fn release_credit(&mut self, cost: usize) {
        self.flow.release(cost);
        self.repay();
    }

    pub fn offers(&mut self) -> &mut Offers {
        &mut self.offers
    }

    #[inline]
    pub fn wait(&mut self) -> &mut Wait {
        &mut self.wait
    }

    /// Rings for the peer's service thread if an answer is overdue. The connection may be `waiting` for none.
    pub fn on_wait_timer(
        &mut self,
        (is_waiting, is_owner): (bool, bool),
        now: Instant,
        reactor: &mut Reactor,
    ) {
        if !self.wait.on_timer((is_waiting, is_owner, self.received), now, reactor) {
            return;
        }
        self.channel.ring();
        // What came earlier may have left the kernel for the peer's own buffer, and is no news there any more.
        if self.has(Capabilities::KERNEL) && self.is_drained() {
            self.send_copy(header(Kind::Ring, 0, 0, 0), &[]);
            self.flush();
        }
    }

    /// Has the link's next turn pump it.
    #[inline]
    pub fn touch(&mut self) {
        self.pending |= PendingWork::PUMP;
        self.touched = true;
    }

    /// Has it polled, if it has been left to ring.
    pub fn wake(&mut self) {
        if !self.is_polled {
            self.touch();
        }
    }

    /// Its descriptor or its interface has news of it.
    pub fn notified(&mut self) {
        self.channel.notified();
        self.touch();
    }

    /// Has the next pump end the connection.
    pub fn set_broken(&mut self, error: Error) {
        self.broken = Some(error);
        self.touch();
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Has it polled if it has work, and lets messages go at once if nothing above it `is_in_the_way`. What is above
    /// it may have a `backlog` too.
    #[inline]
    pub fn settle(&mut self, is_in_the_way: bool, has_backlog: bool, reactor: &mut Reactor) {
        if self.is_full && !std::mem::replace(&mut self.is_stalled, true) {
            self.wait.note(Asked::Answer);
        }
        self.wait.time(self.received, reactor);
        let has_need =
            has_backlog || !self.is_drained() || self.pending.contains(PendingWork::MOVE);
        reactor.note_need(&mut self.has_need, has_need);
        if !self.is_polled && self.has_work() {
            self.is_polled = true;
            self.channel.disarm();
            reactor.poll(self.connection());
            if !std::mem::replace(&mut self.is_trimmed, true) {
                reactor.set_timer(reactor.now() + SWEEP, Timer::Trim(self.connection()));
            }
        }
        if self.has_work() {
            reactor.polled().activate(self.connection());
        }
        // An envelope may wait among the control frames, and a message to the worker itself is read at once.
        let is_open =
            self.is_polled && !is_in_the_way && self.control.is_empty() && !self.is_myself();
        self.open_below = if is_open { self.eager_below.get() } else { 0 };
    }

    pub fn trim(&mut self, now: Instant, reactor: &mut Reactor) {
        // The next long message asks the channel again, which so can tell when they have ceased.
        self.eager_below.set(self.paths.crowded_below);
        self.offers.trim();
        let next = self.channel.trim(now).or(self.is_polled.then(|| now + SWEEP));
        self.is_trimmed = next.is_some();
        next.into_iter().for_each(|time| reactor.set_timer(time, Timer::Trim(self.connection())));
    }

    /// The time of the first call since anything was last sent or received.
    pub fn last_traffic(&mut self) -> Stamp {
        self.tally.last_traffic(self.received)
    }

    /// Whether there was traffic since the last call.
    pub fn take_traffic(&mut self) -> bool {
        self.last_traffic();
        let counts = (self.received, self.tally.eager_messages());
        std::mem::take(&mut self.touched) | (std::mem::replace(&mut self.swept, counts) != counts)
    }

    /// Whether something else tells of its work cheaply enough that it is not polled while it is quiet.
    pub fn is_reported(&self, is_crowded: bool) -> bool {
        self.has(Capabilities::MULTIPLEXED) || (is_crowded && self.has(Capabilities::KERNEL))
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Prepares not to be polled, unless it has work. What it has to pump may `await_owner`.
    pub fn arm(&mut self, await_owner: bool) -> bool {
        let must_pump = self.pending.contains(PendingWork::PUMP) && !self.is_full && !await_owner;
        !must_pump
            && !self.pending.intersects(PendingWork::MOVE | PendingWork::LENT)
            && self.channel.arm(self.is_full)
    }

    pub fn disarm(&mut self) {
        self.channel.disarm();
    }

    /// Stops being polled, if it can be armed. One that waits for room is touched again when it rings.
    pub fn rest(&mut self) -> bool {
        let rests = self.arm(false);
        if rests {
            (self.is_polled, self.open_below, self.pending) = (false, 0, PendingWork::empty());
        }
        rests
    }
}
