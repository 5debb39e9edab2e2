//! One worker's datagrams on one rail: a single queue pair, and an [exchange](crate::retransmission) with each peer.
//!
//! The worker takes in what arrives and answers at once. The transport's thread keeps the time, so a packet is
//! sent again though its sender makes no further call. What that thread takes in wakes a sleeping worker like any
//! other completion. The queue pair is made for the first [`Link`], and goes with the last.

mod queue;
mod timers;

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::os::random_id;
use ucs::{Error, ErrorKind, Result, Settings, error, lock};
use uct::Token;
use zerocopy::{FromBytes, IntoBytes};

use self::queue::Queue;
pub use self::timers::Timers;
use crate::retransmission::{Datagram, Exchange, SegmentHeader};
use crate::verbs::{Completions, Destination, Endpoint, Port};

/// A datagram starts with the id of the link that it is for, and a label.
const FRONT: usize = size_of::<u64>() + size_of::<SegmentHeader>();
/// How many timeouts a link outlasts that has no other path behind it. A connected queue pair has as many.
const LAST_TRIES: u32 = 7;

struct Peer {
    exchange: Exchange,
    /// Once it is connected: where its datagrams go, and the id of the link there.
    far: Option<(Arc<Destination>, u64)>,
    failure: Option<Error>,
    token: Token,
    /// Tells the link of news.
    has_news: Arc<AtomicBool>,
    /// Whether it is in the list of those that may have something to send.
    is_queued: bool,
    /// Its place among those that are timed. That is never after its deadline.
    due: Option<Instant>,
    /// How long it may be silent.
    patience: Duration,
    /// Whether it is news that everything has been acknowledged.
    is_awaited: bool,
}

#[derive(Default)]
struct State {
    queue: Option<Queue>,
    /// By the ids of their links, which are random, so that a stray datagram finds none.
    peers: FxHashMap<u64, Peer>,
    sending: VecDeque<u64>,
    /// Those that may have a deadline, and when the thread will next look at them.
    timed: BTreeSet<(Instant, u64)>,
    alarm: Option<Instant>,
    /// The connections with news that is not yet reported.
    listed: FxHashSet<Token>,
}

pub struct Datagrams {
    state: Mutex<State>,
    /// Whether any connection is listed.
    has_news: AtomicBool,
    /// How long a peer may be silent at first.
    patience: Duration,
    completions: Arc<Completions>,
    timers: Arc<Timers<Self>>,
    port: Arc<Port>,
}

impl Peer {
    fn tell(&self, listed: &mut FxHashSet<Token>) {
        self.has_news.store(true, Relaxed);
        listed.insert(self.token);
    }

    fn fail(&mut self, cause: Error, listed: &mut FxHashSet<Token>) {
        self.failure.get_or_insert(cause);
        self.tell(listed);
    }

    fn enqueue(&mut self, id: u64, sending: &mut VecDeque<u64>) {
        sending.extend((!std::mem::replace(&mut self.is_queued, true)).then_some(id));
    }

    /// Has it looked at by its deadline. One that has moved later is found out then.
    fn schedule(&mut self, id: u64, timed: &mut BTreeSet<(Instant, u64)>) {
        let is_sooner = |time: &Instant| self.due.is_none_or(|due| *time < due);
        if let Some(time) = self.exchange.deadline().filter(is_sooner) {
            self.due.replace(time).into_iter().for_each(|old| _ = timed.remove(&(old, id)));
            timed.insert((time, id));
        }
    }
}

impl State {
    fn receive(&mut self) -> Result<()> {
        let (Self { queue, peers, sending, timed, listed, .. }, mut now) = (self, None);
        let Some(queue) = queue else { return Ok(()) };
        queue.poll(|datagram| {
            let Ok((id, rest)) = u64::read_from_prefix(datagram) else { return };
            let (Some(peer), Ok((label, bytes))) =
                (peers.get_mut(&id), SegmentHeader::read_from_prefix(rest))
            else {
                return;
            };
            let was_answered = peer.exchange.is_answered();
            match peer.exchange.on_datagram(label, bytes, *now.get_or_insert_with(Instant::now)) {
                Err(cause) => peer.fail(cause, listed),
                _ if peer.exchange.has_packets() || peer.exchange.is_answered() != was_answered => {
                    peer.tell(listed);
                }
                _ if peer.is_awaited && peer.exchange.deadline().is_none() => peer.tell(listed),
                _ => {}
            }
            peer.enqueue(id, sending);
            peer.schedule(id, timed);
        })
    }

    /// Sends what is due, as far as there is room.
    fn transmit(&mut self, port: &Port) -> Result<()> {
        let (Some(queue), counters) = (&mut self.queue, &port.device.counters) else {
            return Ok(());
        };
        while let Some(id) = self.sending.pop_front_if(|_| queue.has_room()) {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            while queue.has_room()
                && let Some((to, far_id)) = &peer.far
                && let Some(Datagram { label, bytes, is_repeat }) = peer.exchange.next_datagram()
            {
                counters.datagrams.add_quickly(1);
                counters.retransmissions.add_quickly(is_repeat.into());
                queue.send(to, [far_id.as_bytes(), label.as_bytes(), bytes])?;
            }
            peer.is_queued = !queue.has_room();
            self.sending.extend(peer.is_queued.then_some(id));
        }
        Ok(())
    }
}

impl Datagrams {
    pub fn new(
        (port, completions): (&Arc<Port>, &Arc<Completions>),
        timers: &Arc<Timers<Self>>,
        settings: &Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            has_news: false.into(),
            patience: settings.ib_timeout,
            completions: completions.clone(),
            timers: timers.clone(),
            port: port.clone(),
        })
    }

    /// Opens a link for the connection `token`, which takes packets of up to `longest` bytes.
    pub fn link(
        self: &Arc<Self>,
        token: Token,
        longest: usize,
        settings: &Settings,
    ) -> Result<Link> {
        let (state, id) = (&mut *lock(&self.state), random_id()?);
        let queue = match &mut state.queue {
            Some(queue) => queue,
            none => none.insert(Queue::new(&self.port, &self.completions, settings)?),
        };
        let (exchange, has_news) = (Exchange::new(longest), Arc::<AtomicBool>::default());
        let (far, failure, is_queued, due, is_awaited) = Default::default();
        let peer = Peer {
            exchange,
            far,
            failure,
            token,
            has_news: has_news.clone(),
            is_queued,
            due,
            patience: self.patience,
            is_awaited,
        };
        state.peers.insert(id, peer);
        let endpoint = queue.endpoint();
        Ok(Link { id, endpoint, room: 0, has_news, datagrams: self.clone() })
    }

    fn set_alarm(self: &Arc<Self>, state: &mut State) {
        let first = state.timed.first().map(|it| it.0);
        if let Some(time) = first.filter(|time| state.alarm.is_none_or(|set| *time < set)) {
            state.alarm = Some(time);
            self.timers.set(time, self);
        }
    }

    /// Sends what is due, unless the queue pair has failed in what went `before`.
    fn transmit(self: &Arc<Self>, state: &mut State, before: Result<()>) {
        match before.and_then(|()| state.transmit(&self.port)) {
            Ok(()) => self.set_alarm(state),
            Err(cause) => {
                state.queue = None;
                for peer in state.peers.values_mut() {
                    peer.far = None;
                    peer.fail(cause.clone(), &mut state.listed);
                }
            }
        }
        self.has_news.store(!state.listed.is_empty(), Relaxed);
    }

    fn drive(self: &Arc<Self>, state: &mut State) {
        let received = state.receive();
        self.transmit(state, received);
    }

    /// Whether a [poll](Datagrams::poll) is due, though the queue pair may have had no completion.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    /// Takes in what has come, and appends the tokens of the connections that have had news since the last call.
    pub fn poll(self: &Arc<Self>, ready: &mut Vec<Token>) {
        let state = &mut *lock(&self.state);
        self.drive(state);
        ready.extend(std::mem::take(&mut state.listed));
        self.has_news.store(false, Relaxed);
    }

    /// Sends again what is overdue. Returns whether a link has failed, which no completion tells its worker.
    pub fn on_timer(self: &Arc<Self>, now: Instant) -> bool {
        let state = &mut *lock(&self.state);
        state.alarm.take_if(|alarm| *alarm <= now);
        let (received, mut has_failed) = (state.receive(), false);
        let State { peers, sending, timed, listed, .. } = state;
        while let Some(&(due, id)) = timed.first().filter(|it| it.0 <= now) {
            timed.remove(&(due, id));
            let Some(peer) = peers.get_mut(&id).filter(|it| it.far.is_some()) else { continue };
            peer.due = None;
            peer.exchange.on_time(now);
            peer.enqueue(id, sending);
            if peer.exchange.silence() >= peer.patience && peer.failure.is_none() {
                peer.fail(error!(TimedOut, "no answer came in {:?}", peer.patience), listed);
                has_failed = true;
            }
            peer.schedule(id, timed);
        }
        self.transmit(state, received);
        has_failed || state.queue.is_none()
    }
}

/// What a link has to tell.
pub struct News {
    pub packets: VecDeque<Vec<u8>>,
    /// Whether the peer has acknowledged the first packet.
    pub is_answered: bool,
    /// Why it should be given up. It goes on trying until it is.
    pub failure: Option<Error>,
}

/// One connection's use of the datagrams.
pub struct Link {
    id: u64,
    endpoint: Endpoint,
    /// The most bytes of a packet that one datagram carries. It is zero until the link is connected.
    room: usize,
    has_news: Arc<AtomicBool>,
    datagrams: Arc<Datagrams>,
}

impl Link {
    /// What the peer's end connects to.
    pub fn name(&self) -> (Endpoint, u64) {
        (self.endpoint, self.id)
    }

    pub fn room(&self) -> usize {
        self.room
    }

    pub fn connect(&mut self, (endpoint, id): (Endpoint, u64), settings: &Settings) -> Result<()> {
        let to = Destination::new(&self.datagrams.port, endpoint, settings)?;
        self.room = to.mtu() - FRONT;
        let state = &mut *lock(&self.datagrams.state);
        let peer = state.peers.get_mut(&self.id).expect("it is open");
        peer.far = peer.failure.is_none().then(|| (Arc::new(to), id));
        Ok(())
    }

    /// Sends a packet on a link that is connected.
    pub fn send(&self, packet: Vec<u8>, now: Instant) {
        let state = &mut *lock(&self.datagrams.state);
        let peer = state.peers.get_mut(&self.id).expect("it is open");
        peer.exchange.send(packet, self.room, now);
        peer.enqueue(self.id, &mut state.sending);
        peer.schedule(self.id, &mut state.timed);
        self.datagrams.transmit(state, Ok(()));
    }

    fn with_peer<T>(&self, call: impl FnOnce(&mut Peer) -> T) -> T {
        call(lock(&self.datagrams.state).peers.get_mut(&self.id).expect("it is open"))
    }

    /// Has it bear a longer silence, as nothing could take its place.
    pub fn extend_timeout(&self) {
        self.with_peer(|peer| {
            peer.patience = self.datagrams.patience.saturating_mul(LAST_TRIES);
            peer.failure.take_if(|it| it.kind() == ErrorKind::TimedOut && peer.far.is_some());
        });
    }

    /// Copies of the packets that may not have arrived.
    pub fn unconfirmed(&self) -> Vec<Vec<u8>> {
        self.with_peer(|peer| peer.exchange.unconfirmed().collect())
    }

    /// Whether it is still trying to deliver any. The end of that is then news.
    pub fn is_delivering(&self) -> bool {
        self.poll().failure.is_none()
            && self.with_peer(|peer| {
                peer.is_awaited = true;
                peer.exchange.deadline().is_some()
            })
    }

    /// Whether the interface's last poll has found anything for it.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    pub fn poll(&self) -> News {
        let state = &mut *lock(&self.datagrams.state);
        self.datagrams.drive(state);
        self.has_news.store(false, Relaxed);
        let Peer { exchange, failure, .. } = state.peers.get_mut(&self.id).expect("it is open");
        let (packets, is_answered) = (exchange.take_packets(), exchange.is_answered());
        News { packets, is_answered, failure: failure.clone() }
    }

    /// Ends it, and returns the packets that it has acknowledged and not told of, and those that may not have arrived.
    pub fn stop(self) -> (VecDeque<Vec<u8>>, Vec<Vec<u8>>) {
        self.leave().map_or_else(Default::default, |Peer { mut exchange, .. }| {
            (exchange.take_packets(), exchange.unconfirmed().collect())
        })
    }

    fn leave(&self) -> Option<Peer> {
        let state = &mut *lock(&self.datagrams.state);
        let peer = state.peers.remove(&self.id);
        state.queue.take_if(|_| state.peers.is_empty());
        peer
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave();
    }
}
