//! Pairing the two ends' rails, and making and giving up the [paths](super::recovery) between them.

use std::time::Instant;

use ucs::settings::FOREVER;
use ucs::{Error, Result, Span, error, log};
use uct::Header;
use zerocopy::{FromBytes, IntoBytes};

use super::RcChannel;
use super::packet::{HEAD, HELLO, Head, Hello, RECOVERY, STATE};
use super::path::{Path, State};
use super::recovery::{CLOSED, DATAGRAMS, LEAVING, OPENED, READY, RETURNED, Recovery, Step};
use crate::fabric::MAX_PORTS;
use crate::network::{Network, pair};
use crate::retransmission::widen;
use crate::verbs::Endpoint;

fn garbled() -> Error {
    error!(Protocol, "the peer sent a garbled step of a connection's set-up")
}

fn given_up_there() -> Error {
    error!(Unreachable, "the peer cannot use it")
}

impl RcChannel {
    pub(super) fn send_hello(&mut self) {
        let hello = Hello { nonce: self.nonce, rails: self.fabric.settings.ib_rails.0 as u8 };
        let (head, fabric) = (self.head(HELLO, Header::default()), &self.fabric);
        let network = |&rail: &u8| fabric.rail(rail).port.network.with_state(fabric.is_up(rail));
        self.offered = self.rails.iter().map(network).collect();
        self.socket.send(&[head.as_bytes(), hello.as_bytes(), self.offered.as_bytes()].concat());
    }

    /// Keeps the rails that both ends pair, in the same order.
    #[cold]
    pub(super) fn on_hello(&mut self, payload: &[u8]) -> Result<()> {
        let (hello, rest) = Hello::read_from_prefix(payload).map_err(|_| garbled())?;
        let theirs =
            rest.chunks(size_of::<Network>()).take(MAX_PORTS).map(Network::read_from_bytes);
        let theirs = theirs.collect::<Result<Vec<_>, _>>().map_err(|_| garbled())?;
        let (ours, most) = (
            std::mem::take(&mut self.offered),
            self.fabric.settings.ib_rails.0.min(hello.rails.into()),
        );
        self.rails = match self.nonce > hello.nonce {
            true => pair(&ours, &theirs, most).iter().map(|it| self.rails[it.0]).collect(),
            false => pair(&theirs, &ours, most).iter().map(|it| self.rails[it.1]).collect(),
        };
        self.reports_to.0.networks().note(self.reports_to.1, self.nonce, theirs);
        self.paths.resize_with(self.rails.len(), || None);
        self.recoveries.resize_with(self.rails.len(), Recovery::default);
        (self.is_paired, self.dead) = (true, (u16::MAX << self.rails.len()) as u8);
        self.cause = Some(error!(
            Unreachable,
            "no port is on the same kind of network as one of the peer's"
        ));
        self.choose_path_kind(0, Instant::now());
        self.review();
        Ok(())
    }

    /// Has the kind of path made that suits a channel which sends `len` more bytes with no connected queue pair.
    pub(super) fn choose_path_kind(&mut self, len: usize, now: Instant) {
        if self.is_busy || !self.may_make_paths() {
            return;
        }
        let is_busy = self.demand.count(len, now, &self.fabric.settings);
        if self.needs_pairs() || (is_busy && self.reports_to.0.may_connect()) {
            self.want_pairs();
        } else if !self.datagrams.is_open() {
            self.open_datagrams(self.datagrams.generation().wrapping_add(1));
        }
    }

    fn may_make_paths(&self) -> bool {
        !(self.paths.is_empty() || self.is_closing || self.socket.ended || self.failure.is_some())
    }

    fn needs_pairs(&self) -> bool {
        self.datagrams.has_failed_on_all(self.rails.len())
    }

    fn want_pairs(&mut self) {
        self.is_busy = true;
        for (path, recovery) in self.paths.iter().zip(&mut self.recoveries) {
            if path.as_ref().is_none_or(|it| it.state == State::Dead) {
                recovery.want();
            }
        }
        self.make_paths();
    }

    fn send_step(&mut self, step: Step) {
        let head = self.head(RECOVERY, Header::default());
        self.socket.send_in_turn([head.as_bytes(), step.as_bytes()].concat());
    }

    fn open_datagrams(&mut self, generation: u32) {
        let (queues, token) = &self.reports_to;
        match self.datagrams.open((generation, &self.rails), (&self.fabric, queues), *token) {
            Ok(()) => self.send_step(self.datagrams.step()),
            Err(cause) => self.lose_datagrams(&cause),
        }
        self.choose_path();
    }

    pub(super) fn on_datagrams_proven(&mut self) {
        self.fabric.counters.datagram_paths.add(1);
        self.datagrams.on_proven();
        self.choose_path();
    }

    /// Only a peer that runs acknowledges datagrams, so the last of them take another path too, if there is one.
    pub(super) fn close_datagrams(&mut self) {
        let frames = self.datagrams.close(|packet| self.credit.is_unconfirmed(packet));
        if !self.socket.ended || self.active.is_some() {
            self.backlog.extend(frames);
        }
        self.choose_path();
    }

    fn stop_datagrams(&mut self) {
        let (arrived, unconfirmed) = self.datagrams.stop();
        arrived.into_iter().for_each(|packet| self.take_bytes(packet));
        self.send_again(unconfirmed);
        self.choose_path();
    }

    /// Gives them up for a `cause` found here, and goes on to the next rail or to connected queue pairs.
    #[cold]
    pub(super) fn lose_datagrams(&mut self, cause: &Error) {
        self.stop_datagrams();
        log!(Info, "the connection to {} gives up a path of datagrams: {cause}", self.peer);
        self.datagrams.on_lost();
        self.send_step(self.datagrams.step());
        self.owes_state = true;
        if self.socket.ended && self.active.is_none() {
            self.cause = Some(cause.clone().context("datagrams"));
            self.dead = u8::MAX;
        } else if self.may_make_paths() && self.active.is_none() {
            match self.needs_pairs() {
                true => self.want_pairs(),
                false => return self.open_datagrams(self.datagrams.generation().wrapping_add(1)),
            }
        }
        self.review();
    }

    fn take_datagram_step(&mut self, Step { what, generation, endpoint, link, .. }: Step) {
        let ours = self.datagrams.generation();
        if generation < ours || self.is_closing {
            return;
        } else if generation > ours || (what == CLOSED && self.datagrams.is_open()) {
            // The state may have been in flight.
            self.owes_state |= self.datagrams.is_proven();
            self.stop_datagrams();
            match what {
                OPENED => self.open_datagrams(generation),
                _ => self.datagrams.skip_generation(generation),
            }
            if self.needs_pairs() {
                self.review();
            }
        }
        if what == OPENED && self.datagrams.generation() == generation {
            let state = self.head(STATE, Header::default());
            let connected =
                self.datagrams.connect((endpoint, link), state.as_bytes(), &self.fabric);
            connected.unwrap_or_else(|cause| self.lose_datagrams(&cause));
        }
    }

    fn send_path_step(&mut self, what: u8, rail: usize) {
        let endpoint = self.paths[rail].as_ref().map(|it| it.pair.endpoint).unwrap_or_default();
        let generation = self.recoveries[rail].generation();
        let is_needed = self.needs_pairs().into();
        self.send_step(Step { what, rail: rail as u8, generation, endpoint, link: 0, is_needed });
    }

    /// Tries failed rails again, or gives the queue pairs back if they are idle. Returns when they will be.
    pub(super) fn review_pairs(&mut self, now: Instant) -> Option<Instant> {
        if !self.is_busy {
            return None;
        }
        let frames = self.credit.sent() + self.inbox.consumed;
        let idle_from = self.demand.idle_from(frames, now, &self.fabric.settings);
        if now < idle_from {
            self.recoveries.iter_mut().for_each(|it| it.review(now));
            self.make_paths();
            return (self.fabric.settings.ib_idle < FOREVER).then_some(idle_from);
        }
        for rail in 0..self.paths.len() {
            if let Some(path) = self.paths[rail].as_mut().filter(|it| it.is_kept()) {
                path.state = State::Leaving;
                self.send_path_step(LEAVING, rail);
            }
        }
        self.on_fewer_pairs();
        None
    }

    /// Lets a queue pair go that has not failed.
    fn give_back(&mut self, rail: usize) {
        if self.stop(rail) {
            self.fabric.counters.returned_paths.add(1);
            (self.has_spent_paths, self.owes_state) = (true, true);
        }
        self.on_fewer_pairs();
    }

    fn on_fewer_pairs(&mut self) {
        self.is_busy = self.paths.iter().flatten().any(Path::is_kept)
            || self.recoveries.iter().any(Recovery::is_wanted);
        if !self.is_busy {
            self.demand.on_given_back();
            self.datagrams.reset_losses();
        }
        self.choose_path();
    }

    /// Makes the paths that are wanted, and removes those that were given back.
    #[inline]
    pub(super) fn make_paths(&mut self) {
        if self.has_spent_paths {
            self.has_spent_paths = !(0..self.paths.len()).all(|rail| {
                self.paths[rail].as_ref().is_none_or(|it| it.state != State::Dead)
                    || self.clear(rail)
            });
        }
        if self.recoveries.iter().any(Recovery::is_wanted) && self.failure.is_none() {
            (0..self.paths.len()).for_each(|rail| self.make_path(rail));
            self.choose_path();
        }
    }

    /// Removes a path that has stopped, unless a frame may lie in its buffers.
    fn clear(&mut self, rail: usize) -> bool {
        self.poll_paths();
        let has_frames = self.inbox.is_ready() || self.inbox.has_gap() || self.lent.is_some();
        self.paths[rail].take_if(|_| !has_frames);
        self.paths[rail].is_none()
    }

    #[cold]
    fn make_path(&mut self, rail: usize) {
        if !self.recoveries[rail].is_wanted() || !self.clear(rail) {
            return;
        }
        let Some(peer) = self.recoveries[rail].begin() else { return };
        let (fabric, (queues, token), number) = (&self.fabric, &self.reports_to, self.rails[rail]);
        if !(queues.may_connect() || self.needs_pairs() || peer.is_some_and(|it| it.is_needed != 0))
        {
            self.send_path_step(RETURNED, rail);
            return self.on_fewer_pairs();
        }
        self.is_busy = true;
        match Path::new(fabric.rail(number), queues.completions(number), *token, &fabric.settings) {
            Ok(path) => {
                self.credit.grow_window(path.window());
                self.paths[rail] = Some(path);
                self.send_path_step(OPENED, rail);
                peer.into_iter().for_each(|peer| self.connect(rail, peer.endpoint));
            }
            Err(cause) => self.mark_failed(rail, Some(cause)),
        }
    }

    fn connect(&mut self, rail: usize, peer: Endpoint) {
        let Some(path) = &mut self.paths[rail] else { return };
        path.state = State::Connected;
        match path.pair.connect(peer, &self.fabric.settings) {
            Ok(()) => self.send_path_step(READY, rail),
            Err(cause) => self.lose(rail, Some(cause)),
        }
    }

    fn probe(&mut self, rail: usize) {
        let Some(path) = &mut self.paths[rail] else { return };
        path.state = State::Probing;
        // A switch may drop only the packets that are too long for it.
        let len = path.pair.port.mtu();
        self.send_state(rail, len);
    }

    /// The probe has crossed.
    pub(super) fn on_proven(&mut self, rail: usize) {
        self.fabric.counters.proven_paths.add(1);
        if self.dead & 1 << rail != 0 {
            let port = &self.fabric.rail(self.rails[rail]).port;
            log!(Info, "the connection to {} has its path over {} again", self.peer, port.name);
        }
        self.dead &= !(1 << rail);
        self.recoveries[rail].on_proven();
        self.demand.on_granted();
        self.review();
    }

    /// # Safety
    /// `payload` is readable.
    pub(super) unsafe fn take_step(&mut self, head: Head, payload: Span) -> Result<()> {
        // SAFETY: passed on to the caller.
        let (step @ Step { what, rail, generation, endpoint, .. }, _) =
            unsafe { payload.split() }.ok_or_else(garbled)?;
        if rail == DATAGRAMS && !self.paths.is_empty() {
            self.take_datagram_step(step);
            return Ok(());
        }
        let rail = usize::from(rail);
        let recovery = self.recoveries.get_mut(rail).ok_or_else(garbled)?;
        let (ours, state) = (recovery.generation(), self.paths[rail].as_ref().map(|it| it.state));
        match (what, state) {
            (OPENED, _) if generation > ours => {
                recovery.follow(step);
                self.lose(rail, None);
            }
            (CLOSED, _) if generation > ours => {
                recovery.skip_generation(generation);
                self.stop(rail);
                self.mark_failed(rail, None);
            }
            (LEAVING | RETURNED, _) if generation >= ours => {
                if generation > ours {
                    recovery.skip_generation(generation);
                }
                // The peer sends nothing more on it, so with all its frames here none is half way.
                let has_all = widen(head.sequence, self.inbox.consumed) <= self.inbox.consumed;
                if let Some(path) = &mut self.paths[rail] {
                    path.ends_cleanly |=
                        has_all && matches!(path.state, State::Proven | State::Leaving);
                }
                self.give_back(rail);
                match (what, state) {
                    (LEAVING, _) => self.send_path_step(RETURNED, rail),
                    (_, Some(State::Opened)) if !self.is_busy => self.demand.on_refused(),
                    _ => {}
                }
            }
            _ if generation != ours => {}
            (OPENED, Some(State::Opened)) => self.connect(rail, endpoint),
            (READY, Some(State::Connected)) => self.probe(rail),
            (CLOSED, _) => self.lose(rail, None),
            _ => {}
        }
        Ok(())
    }

    /// Stops a path, and returns whether it was running. Its frames in flight go again.
    fn stop(&mut self, rail: usize) -> bool {
        let path = self.paths[rail].as_mut().filter(|it| it.state != State::Dead);
        path.map(Path::stop).map(|packets| self.send_again(packets)).is_some()
    }

    /// Queues those of a stopped path's `packets` that are frames which the peer may lack.
    fn send_again(&mut self, packets: Vec<Vec<u8>>) {
        self.backlog
            .extend(packets.into_iter().filter(|packet| self.credit.is_unconfirmed(packet)));
    }

    /// Gives up a path, for a `cause` found here or because the peer has.
    #[cold]
    pub(super) fn lose(&mut self, rail: usize, cause: Option<Error>) {
        if self.stop(rail) {
            self.mark_failed(rail, cause);
        }
    }

    /// The same for a rail that has no running path.
    fn mark_failed(&mut self, rail: usize, cause: Option<Error>) {
        if cause.is_some() {
            self.send_path_step(CLOSED, rail);
        }
        let name = &self.fabric.rail(self.rails[rail]).port.name;
        let cause = self.cause.insert(cause.unwrap_or_else(given_up_there).context(name));
        self.recoveries[rail].on_lost();
        if self.dead & 1 << rail != 0 {
            return self.choose_path();
        } else if self.failure.is_none() {
            log!(Warn, "the connection to {} has lost its path over {cause}", self.peer);
            self.fabric.counters.failed_paths.add(1);
        }
        (self.dead, self.owes_state) = (self.dead | 1 << rail, true);
        self.review();
        // If the cause is the peer's, the other paths then run out of time together.
        self.ask_every_path();
    }

    /// Sends on every proven path, so that each finds out whether it still works.
    pub(super) fn ask_every_path(&mut self) {
        for rail in 0..self.paths.len() {
            if self.paths[rail].as_ref().is_some_and(|path| path.state == State::Proven) {
                self.send_state(rail, HEAD);
            }
        }
        if self.active.is_none() {
            self.send_state_by_datagram();
        }
    }

    fn choose_path(&mut self) {
        let state = |rail: usize| self.paths[rail].as_ref().map(|path| path.state);
        let is_coming = |rail: usize| {
            self.recoveries[rail].is_wanted()
                || matches!(state(rail), Some(State::Opened | State::Connected | State::Probing))
        };
        let mut rails = 0..self.paths.len();
        self.settled = self.is_paired
            && self.datagrams.is_open() == self.datagrams.is_proven()
            && !rails.clone().any(|it| self.dead & 1 << it == 0 && is_coming(it));
        self.active =
            rails.find(|&it| state(it) == Some(State::Proven)).filter(|_| self.failure.is_none());
    }

    /// Chooses the path to send on, or fails for want of one.
    fn review(&mut self) {
        self.choose_path();
        let (u8::MAX, Some(cause), None) = (self.dead, &self.cause, &self.failure) else { return };
        if self.datagrams.is_open() {
            return;
        }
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
        self.fail(error!(Unreachable, "no RDMA path is left ({cause}), and {tcp}"));
    }
}
