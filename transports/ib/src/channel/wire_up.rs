//! Pairing the two ends' rails, and making and giving up the [paths](super::recovery) between them.

use std::mem;

use ucs::{Error, Result, Span, error, log};
use uct::Header;
use zerocopy::{FromBytes, IntoBytes};

use super::RcChannel;
use super::packet::{HEAD, HELLO, Head, Hello, RECOVERY, STATE};
use super::path::{Path, State};
use super::recovery::{CLOSED, OPENED, READY, Recovery, Step};
use crate::fabric::MAX_PORTS;
use crate::network::{Network, pair};
use crate::verbs::Endpoint;

fn garbled() -> Error {
    error!(Protocol, "the peer sent a garbled step of a connection's set-up")
}

fn given_up_there() -> Error {
    error!(Unreachable, "the peer cannot use it")
}

impl RcChannel {
    fn networks(&self) -> Vec<Network> {
        self.rails.iter().map(|&rail| self.fabric.rail(rail).port.network).collect()
    }

    pub(super) fn say_hello(&mut self) {
        let hello = Hello { lot: self.lot, rails: self.fabric.settings.ib_rails.0 as u8 };
        let head = self.head(HELLO, Header::default());
        self.socket.send(&[head.as_bytes(), hello.as_bytes(), self.networks().as_bytes()].concat());
    }

    /// Keeps the rails that both ends pair, in the same order.
    #[cold]
    pub(super) fn on_hello(&mut self, payload: &[u8]) -> Result<()> {
        let (hello, rest) = Hello::read_from_prefix(payload).map_err(|_| garbled())?;
        let theirs =
            rest.chunks(size_of::<Network>()).take(MAX_PORTS).map(Network::read_from_bytes);
        let theirs = theirs.collect::<Result<Vec<_>, _>>().map_err(|_| garbled())?;
        let (ours, most) =
            (self.networks(), self.fabric.settings.ib_rails.0.min(hello.rails.into()));
        self.rails = match self.lot > hello.lot {
            true => pair(&ours, &theirs, most).iter().map(|it| self.rails[it.0]).collect(),
            false => pair(&theirs, &ours, most).iter().map(|it| self.rails[it.1]).collect(),
        };
        self.paths.resize_with(self.rails.len(), || None);
        self.recoveries.resize_with(self.rails.len(), Recovery::default);
        (self.is_paired, self.dead) = (true, (u16::MAX << self.rails.len()) as u8);
        self.cause = Some(error!(
            Unreachable,
            "no port that is up is on the same kind of network as one of the peer's"
        ));
        self.recoveries.iter_mut().for_each(Recovery::want);
        self.review();
        Ok(())
    }

    fn tell(&mut self, what: u8, rail: usize) {
        let endpoint = self.paths[rail].as_ref().map(|it| it.pair.endpoint).unwrap_or_default();
        let generation = self.recoveries[rail].generation();
        let (head, step) = (
            self.head(RECOVERY, Header::default()),
            Step { what, rail: rail as u8, generation, endpoint },
        );
        self.socket.send_in_turn([head.as_bytes(), step.as_bytes()].concat());
    }

    /// Makes the paths that are wanted.
    #[inline]
    pub(super) fn make_paths(&mut self) {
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
        let (fabric, (completions, token), number) =
            (&self.fabric, &self.reports_to, self.rails[rail]);
        match Path::new(
            fabric.rail(number),
            &completions[usize::from(number)],
            *token,
            &fabric.settings,
        ) {
            Ok(path) => {
                self.window = self.window.max(path.window());
                self.paths[rail] = Some(path);
                self.tell(OPENED, rail);
                peer.into_iter().for_each(|peer| self.connect(rail, peer));
            }
            Err(cause) => self.go_without(rail, Some(cause)),
        }
    }

    fn connect(&mut self, rail: usize, peer: Endpoint) {
        let Some(path) = &mut self.paths[rail] else { return };
        path.state = State::Connected;
        match path.pair.connect(peer, &self.fabric.settings) {
            Ok(()) => self.tell(READY, rail),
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
        self.review();
    }

    /// # Safety
    /// `payload` is readable.
    pub(super) unsafe fn take_step(&mut self, payload: Span) -> Result<()> {
        // SAFETY: passed on to the caller.
        let (Step { what, rail, generation, endpoint }, _) =
            unsafe { payload.split() }.ok_or_else(garbled)?;
        let rail = usize::from(rail);
        let recovery = self.recoveries.get_mut(rail).ok_or_else(garbled)?;
        let (ours, state) = (recovery.generation(), self.paths[rail].as_ref().map(|it| it.state));
        match (what, state) {
            (OPENED, _) if generation > ours => {
                recovery.follow(generation, endpoint);
                self.lose(rail, None);
            }
            (CLOSED, _) if generation > ours => {
                recovery.pass_over(generation);
                self.stop(rail);
                self.go_without(rail, None);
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
        let is_frame = |packet: &Vec<u8>| packet[mem::offset_of!(Head, kind)] < STATE;
        path.map(|path| self.backlog.extend(path.stop().into_iter().filter(is_frame))).is_some()
    }

    /// Gives up a path, for a `cause` found here or because the peer has.
    #[cold]
    pub(super) fn lose(&mut self, rail: usize, cause: Option<Error>) {
        if self.stop(rail) {
            self.go_without(rail, cause);
        }
    }

    /// The same for a rail that has no running path.
    fn go_without(&mut self, rail: usize, cause: Option<Error>) {
        if cause.is_some() {
            self.tell(CLOSED, rail);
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
    }

    fn choose_path(&mut self) {
        let state = |rail: usize| self.paths[rail].as_ref().map(|path| path.state);
        let is_coming = |rail: usize| {
            self.recoveries[rail].is_wanted()
                || matches!(state(rail), Some(State::Opened | State::Connected | State::Probing))
        };
        let mut rails = 0..self.paths.len();
        self.settled =
            self.is_paired && !rails.clone().any(|it| self.dead & 1 << it == 0 && is_coming(it));
        self.active =
            rails.find(|&it| state(it) == Some(State::Proven)).filter(|_| self.failure.is_none());
    }

    /// Chooses the path to send on, or fails for want of one.
    fn review(&mut self) {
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
        self.fail(error!(Unreachable, "no RDMA path is left ({cause}), and {tcp}"));
    }
}
