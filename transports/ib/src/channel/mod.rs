//! The channel: frames over the first rail that works, with the control socket behind it.
//!
//! It starts on the socket, where the ends pair their rails and swap their addresses, and moves to [datagrams] once a
//! full-sized one has crossed. While it is [busy](demand) it has a connected queue pair on each rail, and takes the first
//! that is proven in the same way. When a path fails or is given back, what it had in flight is sent again on the
//! next, and a failed one is [made anew](recovery) later. The socket's hang-up stays the peer's death notice.

mod credit;
mod datagrams;
mod demand;
mod drive;
mod packet;
mod path;
mod recovery;
mod socket;
mod wire_up;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Span};
use uct::{Channel, Frame, Header, Sent, Token};
use zerocopy::IntoBytes;

use self::credit::Credit;
use self::datagrams::DatagramPath;
use self::demand::Demand;
use self::packet::{FRAME, HEAD, Head, Inbox, PIGGYBACKED, Piggyback, Storage};
use self::path::{Path, State};
use self::recovery::Recovery;
pub use self::socket::SocketPath;
use crate::fabric::Fabric;
use crate::nearness::Rails;
use crate::network::Network;
use crate::queues::Queues;
use crate::verbs::{CHAIN, Completion};

/// This many frames of a burst are posted as they come, and the rest in chains.
const UNCHAINED: usize = 8;
/// How often the rails ask after a peer whose socket has gone silent, and an idle channel looks at its paths.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct RcChannel {
    /// This end's rails: those on offer, and then those that are paired with the peer's. In this module a rail is
    /// known by its place here.
    rails: Rails,
    /// What it has put in its hello. Both ends pair by that, whatever has become of the ports since.
    nonce: u64,
    offered: Vec<Network>,
    /// By rail.
    paths: Vec<Option<Path>>,
    recoveries: Vec<Recovery>,
    datagrams: DatagramPath,
    demand: Demand,
    /// Whether it has connected queue pairs, or is trying to get them.
    is_busy: bool,
    /// Whether one that was given back is still there, as a frame may lie in its buffers.
    has_spent_paths: bool,
    /// Where its paths report, and what they report under.
    reports_to: (Arc<Queues>, Token),
    /// The first path that is proven.
    active: Option<usize>,
    /// A bit for each rail that is missing or has failed, and why the last one did.
    dead: u8,
    cause: Option<Error>,
    socket: SocketPath,
    falls_back: bool,
    peer: ucs::Identity,
    /// Whether the peer's hello has come, and whether every path is proven or has failed before.
    is_paired: bool,
    settled: bool,

    credit: Credit,
    /// All frames up to this count have left, and this is the last that was held.
    left: u64,
    held: u64,
    burst: usize,
    /// Frames that wait for a path. No others are accepted meanwhile.
    backlog: VecDeque<Vec<u8>>,
    /// The room that was reserved, and its path; without one it lies in `draft`.
    reserved: (Span, Option<usize>),
    draft: Vec<u8>,
    piggyback: Option<Piggyback>,

    inbox: Inbox,
    /// Whether the peer must be sent a head, even with no frame.
    owes_state: bool,
    /// What holds the frame that the caller is reading.
    lent: Option<Storage>,
    completions: Vec<Completion>,

    failure: Option<Error>,
    /// Whether the failure has been reported, or only the socket's close remains.
    finished: bool,
    /// Whether it makes no more paths.
    is_closing: bool,
    fabric: Arc<Fabric>,
}

impl RcChannel {
    /// Its paths report to `queues` under `token`.
    pub fn new(
        fabric: Arc<Fabric>,
        queues: &Arc<Queues>,
        token: Token,
        socket: SocketPath,
        falls_back: bool,
    ) -> Result<Self> {
        let mut channel = Self {
            rails: fabric.nearness.ranking(None).all(|_| true),
            nonce: ucs::os::random_id()?,
            offered: Vec::new(),
            recoveries: Vec::new(),
            datagrams: DatagramPath::default(),
            demand: Demand::default(),
            is_busy: false,
            has_spent_paths: false,
            reports_to: (queues.clone(), token),
            paths: Vec::new(),
            active: None,
            dead: 0,
            cause: None,
            socket,
            falls_back,
            peer: Default::default(),
            is_paired: false,
            settled: false,
            credit: Credit::new(),
            left: 0,
            held: 0,
            burst: 0,
            backlog: VecDeque::new(),
            reserved: (Span::EMPTY, None),
            draft: Vec::new(),
            piggyback: None,
            inbox: Inbox::default(),
            owes_state: false,
            lent: None,
            completions: Vec::new(),
            failure: None,
            finished: false,
            is_closing: false,
            fabric,
        };
        channel.send_hello();
        Ok(channel)
    }

    /// The head of the next packet.
    #[inline]
    fn head(&mut self, kind: u8, header: Header) -> Head {
        self.credit.head(kind, header, self.inbox.consumed)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.credit.may_send()
            && self.backlog.is_empty()
            && !self.socket.is_stalled()
            && self.active.is_none_or(|rail| self.paths[rail].as_ref().is_some_and(Path::has_room))
    }

    /// Brings `left` up to date, and returns whether every frame has.
    #[inline]
    fn count_left(&mut self) -> bool {
        let waiting = !self.backlog.is_empty()
            || self.socket.is_stalled()
            || self.paths.iter().flatten().any(|path| path.unposted > 0);
        if !waiting || self.failure.is_some() {
            self.left = self.credit.sent();
        }
        self.left == self.credit.sent()
    }

    #[inline]
    fn end_loan(&mut self) {
        if let Some(storage) = self.lent.take() {
            self.free_storage(storage);
        }
    }
}

impl Channel for RcChannel {
    fn name_peer(&mut self, peer: ucs::Identity) {
        self.peer = peer;
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Option<Span> {
        assert!(len <= uct::WHOLE_FRAME, "a frame of {len} bytes is too long");
        if !self.has_room() {
            self.socket.has_news |= !self.credit.may_send();
            self.drive();
            if !self.has_room() && self.failure.is_none() {
                return None;
            }
        }
        let path = self.active.and_then(|rail| self.paths[rail].as_mut());
        let size = HEAD + len + self.piggyback.map_or(0, |_| size_of::<Piggyback>());
        self.reserved = match path.map(|path| path.reserve(size)) {
            Some(Ok(room)) => (room, self.active),
            _ => {
                self.draft = vec![0; size];
                (self.draft.as_mut_slice().into(), None)
            }
        };
        Some(self.reserved.0.skip(HEAD).take(len))
    }

    #[inline]
    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        let (piggyback, (room, rail)) = (self.piggyback.take(), self.reserved);
        let head = self.head(if piggyback.is_some() { PIGGYBACKED } else { FRAME }, header);
        // SAFETY: the room was reserved with space for the head and the piggyback.
        let len = unsafe {
            Span::from(head.as_bytes()).copy_to(room);
            len + piggyback.map_or(0, |it| Span::from(it.as_bytes()).copy_to(room.skip(HEAD + len)))
        };
        self.credit.on_sent();
        self.burst += 1;
        if let Some(rail) = rail
            && let Some(path) = &mut self.paths[rail]
        {
            path.commit(HEAD + len);
            if self.burst <= UNCHAINED || path.unposted == CHAIN {
                self.post(rail, false);
            }
        } else if self.failure.is_none() {
            self.draft.truncate(HEAD + len);
            self.backlog.push_back(std::mem::take(&mut self.draft));
            self.drive();
        }
        if self.count_left() {
            return Sent::Left;
        }
        self.held = self.credit.sent();
        Sent::Held(self.held)
    }

    fn defer(&mut self, Header { code, word }: Header) -> bool {
        self.piggyback.is_none() && self.piggyback.replace(Piggyback { word, code }).is_none()
    }

    /// Every frame is copied.
    fn reclaim(&mut self) -> bool {
        true
    }

    fn flush(&mut self) -> u64 {
        self.burst = 0;
        if self.left < self.credit.sent() || !self.settled {
            self.drive();
            self.count_left();
        }
        self.left.min(self.held)
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        self.end_loan();
        if !self.inbox.is_ready() && !self.finished {
            self.drive();
        }
        if let Some(Piggyback { word, code }) = self.inbox.next_piggyback() {
            return Ok(Some(Frame {
                header: Header { code, word },
                payload: Span::EMPTY,
                more: 0,
            }));
        }
        let Some(frame) = self.inbox.next() else {
            self.finished = self.failure.is_some();
            return self.failure.clone().map_or(Ok(None), Err);
        };
        self.lent = Some(frame.storage);
        if self.credit.is_update_due(self.inbox.consumed) {
            self.owes_state = true;
            self.pump();
        }
        Ok(Some(Frame { header: frame.header, payload: frame.payload, more: 0 }))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn notified(&mut self) {
        self.socket.notified();
    }

    fn arm(&mut self, blocked: bool) -> bool {
        self.end_loan();
        let (was_held, dead) = (self.left < self.credit.sent(), self.dead);
        self.notified();
        self.drive();
        let socket_is_quiet = self.socket.arm();
        let unblocked = self.count_left() && (was_held || self.has_room());
        socket_is_quiet
            && !(self.inbox.is_ready()
                || self.failure.is_some()
                || self.dead != dead
                || (blocked && unblocked))
    }

    fn ring(&mut self) {
        self.send_state_by_socket();
    }

    fn trim(&mut self, now: Instant) -> Option<Instant> {
        self.paths.iter_mut().flatten().for_each(Path::trim);
        if self.failure.is_some() {
            None
        } else if self.socket.ended {
            self.ask_every_path();
            Some(now + HEARTBEAT)
        } else {
            // No call comes before the time returned, and the next burst must not wait long for one.
            let idle_from = self.review_pairs(now).map(|time| time.min(now + HEARTBEAT));
            self.socket.trim(now).into_iter().chain(idle_from).min()
        }
    }

    fn close(&mut self) -> Poll<()> {
        self.end_loan();
        if !self.finished {
            (self.is_closing, self.socket.has_news) = (true, true);
            // This finds out whether the socket is still there, and gives the datagrams the backlog.
            self.drive();
            self.close_datagrams();
            self.drive();
            while let Some(frame) = self.inbox.next() {
                self.free_storage(frame.storage);
            }
            for rail in 0..self.paths.len() {
                if self.paths[rail].as_ref().is_some_and(Path::ends_unsignalled) {
                    self.send_state(rail, HEAD);
                }
            }
            let in_flight = |path: &Path| {
                matches!(path.state, State::Proven | State::Leaving) && !path.is_idle()
            };
            if self.failure.is_none()
                && (!self.count_left()
                    || !self.backlog.is_empty()
                    || (self.socket.ended && self.active.is_none() && self.datagrams.is_closing())
                    || self.paths.iter().flatten().any(in_flight))
            {
                return Poll::Pending;
            }
            self.finished = true;
        }
        if self.socket.ended { Poll::Ready(()) } else { self.socket.channel.close() }
    }
}

impl Drop for RcChannel {
    fn drop(&mut self) {
        // Without a close, the socket takes what it can of the frames that are still in flight.
        if !self.finished && self.failure.is_none() {
            self.is_closing = true;
            self.poll_paths();
            let (_, by_datagrams) = self.datagrams.stop();
            for packet in self.paths.iter_mut().flatten().flat_map(Path::stop).chain(by_datagrams) {
                self.socket.send(&packet);
            }
        }
        self.reports_to.0.networks().forget(self.reports_to.1, self.nonce);
        self.end_loan();
        std::mem::take(&mut self.inbox)
            .into_frames()
            .for_each(|frame| self.free_storage(frame.storage));
    }
}
