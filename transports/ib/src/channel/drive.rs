//! Moving a channel along: taking in packets, wiring up and giving up paths, sending what waits.

use std::mem;
use std::sync::Once;

use ucs::{Error, Result, Span, error, log};
use uct::Header;
use zerocopy::{FromBytes, IntoBytes};

use super::RcChannel;
use super::packet::{Arrival, HEAD, HELLO, Head, Home, RECOVERY, RIDDEN, Rider, STATE, widen};
use super::path::{Path, State};
use super::recovery::CLOSED;
use crate::verbs::{Completion, Endpoint};

fn malformed() -> Error {
    error!(Protocol, "the peer sent a packet that rc_verbs does not know")
}

impl RcChannel {
    /// Does everything that can be done now.
    #[inline]
    pub(super) fn drive(&mut self) {
        let by_socket = !self.settled || self.active.is_none() || self.inbox.has_gap();
        if (by_socket || self.socket.has_news || self.socket.is_stalled()) && !self.socket.ended {
            self.read_socket();
        }
        self.poll_paths();
        if self.owes_state || self.left < self.sent || !self.backlog.is_empty() {
            self.pump();
        }
    }

    #[inline(never)]
    fn read_socket(&mut self) {
        self.socket.has_news = false;
        self.socket.channel.notified();
        self.socket.flush();
        self.socket.send_waiting();
        let cause = loop {
            match self.socket.receive() {
                Ok(None) => return,
                Ok(Some(bytes)) => self.take(bytes[..].into(), Home::Heap { _bytes: bytes }),
                Err(cause) => break cause,
            }
        };
        self.socket.ended = true;
        if !self.socket.channel.went_silent() || self.active.is_none() {
            return self.fail(cause);
        }
        log!(Warn, "the connection to {} goes on without its control socket: {cause}", self.peer);
        self.backlog.extend(self.socket.unconfirmed.drain(..).map(|(_, packet)| packet));
        self.owes_state = true;
        self.ask_every_path();
    }

    #[inline]
    pub(super) fn poll_paths(&mut self) {
        for rail in 0..self.paths.len() {
            let Some(path) = &mut self.paths[rail] else { continue };
            path.pair.poll(&mut self.completions);
            if !self.completions.is_empty() {
                let mut completions = mem::take(&mut self.completions);
                completions.drain(..).for_each(|completion| self.complete(rail, completion));
                self.completions = completions;
            }
            if !self.inbox.is_ready()
                && let Some(Err(cause)) = self.paths[rail].as_mut().map(Path::repost)
            {
                self.lose(rail, Some(cause));
            }
        }
    }

    #[inline]
    fn complete(&mut self, rail: usize, completion: Completion) {
        let Some(path) = &mut self.paths[rail] else { return };
        let home = |number| Home::Buffer { rail: rail as u8, number };
        match completion {
            Completion::Received { buffer, len, .. } => {
                let packet = path.receives.buffer(buffer).take(len);
                self.take(packet, home(buffer));
            }
            Completion::Done(count) => {
                path.retire(count);
                if path.state == State::Probing {
                    path.state = State::Proven;
                    self.fabric.counters.proven_paths.add(1);
                    if self.dead & 1 << rail != 0 {
                        log!(
                            Info,
                            "the connection to {} has its path over {} again",
                            self.peer,
                            path.rail.port.name
                        );
                    }
                    self.dead &= !(1 << rail);
                    self.recoveries[rail].on_proven();
                    self.review();
                }
            }
            Completion::Failed { buffer, done, cause, .. } => {
                path.retire(done);
                self.lose(rail, Some(cause));
                buffer.into_iter().for_each(|buffer| self.vacate(home(buffer)));
            }
        }
    }

    /// Takes in a `packet` that `home` holds.
    #[inline]
    fn take(&mut self, packet: Span, home: Home) {
        // SAFETY: the home keeps the packet readable.
        let spent = match unsafe { packet.split::<Head>() } {
            _ if self.finished => Ok(Some(home)),
            Some((head, payload)) => self.take_state(head, payload).and_then(|()| {
                if head.kind >= STATE {
                    return Ok(Some(home));
                }
                let header = Header { code: head.code, word: head.word };
                let mut frame = Arrival { header, payload, rider: None, home };
                if head.kind == RIDDEN {
                    let len = payload.len.saturating_sub(size_of::<Rider>());
                    // SAFETY: the home keeps the packet readable.
                    let (rider, _) = unsafe { payload.skip(len).split() }.ok_or_else(malformed)?;
                    (frame.payload, frame.rider) = (payload.take(len), Some(rider));
                }
                Ok(self.inbox.accept(head.sequence, self.window, frame)?.map(|frame| frame.home))
            }),
            None => Err(malformed()),
        };
        match spent {
            Ok(home) => home.into_iter().for_each(|home| self.vacate(home)),
            Err(error) => self.fail(error),
        }
    }

    #[inline]
    fn take_state(&mut self, head: Head, payload: Span) -> Result<()> {
        let consumed = widen(head.consumed, self.sent);
        if consumed > self.sent || head.kind > RECOVERY || (head.kind == HELLO && self.connected) {
            return Err(malformed());
        }
        self.limit = self.limit.max(consumed + u64::from(head.window));
        while self.socket.unconfirmed.pop_front_if(|(number, _)| *number < consumed).is_some() {}
        if head.kind == RECOVERY {
            // SAFETY: the caller holds the packet's home.
            unsafe { self.take_step(payload) }?;
        }
        if !self.settled || head.dead & !self.dead != 0 || head.kind == HELLO {
            // SAFETY: the caller holds the packet's home.
            let endpoints = (head.kind == HELLO).then(|| unsafe { payload.to_vec() });
            self.wire_up(head, endpoints)?;
        }
        Ok(())
    }

    #[cold]
    fn wire_up(&mut self, head: Head, endpoints: Option<Vec<u8>>) -> Result<()> {
        for rail in 0..self.paths.len() {
            if head.dead & 1 << rail != 0 && self.recoveries[rail].generation() == 0 {
                self.lose(rail, None);
            }
            let Some(path) = self.paths[rail].as_mut().filter(|it| it.state == State::Waiting)
            else {
                continue;
            };
            if let Some(endpoints) = &endpoints {
                let bytes = endpoints.get(rail * size_of::<Endpoint>()..).unwrap_or_default();
                let (peer, _) = Endpoint::read_from_prefix(bytes).map_err(|_| malformed())?;
                if let Err(cause) = path.pair.connect(peer, &self.fabric.settings) {
                    self.lose(rail, Some(cause));
                }
            } else if self.connected && head.connected != 0 {
                self.probe(rail);
            }
        }
        if endpoints.is_some() {
            (self.connected, self.owes_state) = (true, true);
        }
        Ok(())
    }

    pub(super) fn probe(&mut self, rail: usize) {
        let Some(path) = &mut self.paths[rail] else { return };
        path.state = State::Probing;
        // A switch may drop only the packets that are too long for it.
        let len = path.pair.port.mtu();
        self.send_state(rail, len);
    }

    /// Gives up a path, for a `cause` found here or because the peer has.
    #[cold]
    pub(super) fn lose(&mut self, rail: usize, cause: Option<Error>) {
        let Some(path) = self.paths[rail].as_mut().filter(|it| it.state != State::Dead) else {
            return;
        };
        let (was_dead, is_found_here) = (self.dead & 1 << rail != 0, cause.is_some());
        let is_news = !was_dead && (is_found_here || self.connected) && self.failure.is_none();
        let cause = cause.unwrap_or_else(|| error!(Unreachable, "the peer cannot use it"));
        let cause = self.cause.insert(cause.context(&path.rail.port.name));
        if is_news {
            log!(Warn, "the connection to {} has lost its path over {cause}", self.peer);
            self.fabric.counters.failed_paths.add(1);
        }
        let is_frame = |packet: &Vec<u8>| packet[mem::offset_of!(Head, kind)] < STATE;
        self.backlog.extend(path.stop().into_iter().filter(is_frame));
        if !self.connected {
            self.paths[rail] = None;
        } else {
            self.recoveries[rail].on_lost();
        }
        if is_found_here && self.recoveries[rail].generation() > 0 {
            self.tell(CLOSED, rail);
        }
        if was_dead {
            return self.choose_path();
        }
        (self.dead, self.owes_state) = (self.dead | 1 << rail, true);
        self.review();
        // If the cause is the peer's, the other paths then run out of time together.
        self.ask_every_path();
    }

    fn choose_path(&mut self) {
        let mut states = self.paths.iter().map(|path| path.as_ref().map(|path| path.state));
        self.settled =
            !states.clone().any(|it| matches!(it, Some(State::Waiting | State::Probing)));
        self.active =
            states.position(|it| it == Some(State::Proven)).filter(|_| self.failure.is_none());
    }

    /// Chooses the path to send on, or fails for want of one.
    pub(super) fn review(&mut self) {
        self.choose_path();
        let (u8::MAX, Some(cause), None) = (self.dead, &self.cause, &self.failure) else { return };
        let tcp = match (self.socket.ended, self.falls_back) {
            (false, true) => {
                return log!(
                    Warn,
                    "the connection to {} falls back to TCP, after {cause}",
                    self.peer
                );
            }
            (true, _) => "its host does not answer over TCP",
            (false, false) => "UCX_TLS leaves out tcp",
        };
        let failure = error!(Unreachable, "no RDMA path is left ({cause}), and {tcp}");
        // Told this, the peer reports the same cause and not a mere hang-up.
        self.send_state_by_socket();
        self.fail(failure);
    }

    pub(super) fn send_state_by_socket(&mut self) -> bool {
        let state = self.head(STATE, Header::default());
        self.socket.send(state.as_bytes())
    }

    /// Breaks the channel. What has arrived is still handed up.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.active = None;
        self.backlog.clear();
    }

    #[inline]
    pub(super) fn vacate(&mut self, home: Home) {
        if let Home::Buffer { rail, number } = home
            && let Some(path) = &mut self.paths[usize::from(rail)]
            && let Err(cause) = path.recycle(number)
        {
            self.lose(rail.into(), Some(cause));
        }
    }

    #[inline]
    pub(super) fn post(&mut self, rail: usize, signal: bool) {
        if let Some(Err(cause)) = self.paths[rail].as_mut().map(|path| path.post(signal)) {
            self.lose(rail, Some(cause));
        }
    }

    /// Sends the state in a signalled packet of `len` bytes, if the path has room.
    pub(super) fn send_state(&mut self, rail: usize, len: usize) -> bool {
        let head = self.head(STATE, Header::default());
        let Some(path) = self.paths[rail].as_mut().filter(|it| it.has_room()) else { return false };
        match path.reserve(len) {
            Ok(room) => {
                // SAFETY: the room holds `len` bytes. It may hold another connection's old data.
                unsafe {
                    room.address.write_bytes(0, len);
                    Span::from(head.as_bytes()).copy_to(room);
                }
                path.commit(len);
                self.post(rail, true);
            }
            Err(cause) => self.lose(rail, Some(cause)),
        }
        true
    }

    /// Sends on every proven path, so that each finds out whether it still works.
    pub(super) fn ask_every_path(&mut self) {
        for rail in 0..self.paths.len() {
            if self.paths[rail].as_ref().is_some_and(|path| path.state == State::Proven) {
                self.send_state(rail, HEAD);
            }
        }
    }

    /// Sends the backlog and the state, as far as there is room.
    #[inline(never)]
    pub(super) fn pump(&mut self) {
        if self.failure.is_some() {
            return;
        }
        while let Some(packet) = self.backlog.pop_front() {
            let path = self.active.and_then(|rail| self.paths[rail].as_mut());
            let room = path.map(|it| (it.has_room().then(|| it.reserve(packet.len())), it));
            if let Some((Some(Err(cause)), path)) = &room
                && !path.has_loans()
            {
                static WARNED: Once = Once::new();
                WARNED
                    .call_once(|| log!(Warn, "messages go over TCP for lack of buffers: {cause}"));
            }
            let is_taken = match room {
                Some((None, _)) => false,
                Some((Some(Err(_)), path)) if path.has_loans() => false,
                Some((Some(Ok(room)), path)) => {
                    // SAFETY: the room was reserved for it.
                    path.commit(unsafe { Span::from(&packet[..]).copy_to(room) });
                    true
                }
                _ if self.socket.send(&packet) => {
                    self.fabric.counters.socket_sends.add(1);
                    let (head, _) = Head::read_from_prefix(&packet).expect("it has a head");
                    self.socket.unconfirmed.push_back((widen(head.sequence, self.sent), packet));
                    continue;
                }
                _ => false,
            };
            if !is_taken {
                self.backlog.push_front(packet);
                break;
            }
        }
        (0..self.paths.len()).for_each(|rail| self.post(rail, false));
        if mem::take(&mut self.owes_state) {
            let is_told = match self.active {
                Some(rail) => self.send_state(rail, HEAD),
                None => self.send_state_by_socket(),
            };
            self.owes_state |= !is_told;
        }
    }
}
