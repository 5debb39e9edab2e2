//! A channel's steps in the [recovery](super::recovery) of a rail.

use ucs::{Result, Span, error};
use uct::Header;
use zerocopy::IntoBytes;

use super::RcChannel;
use super::packet::RECOVERY;
use super::path::{Path, State};
use super::recovery::{CLOSED, OPENED, READY, Recovery, Step};
use crate::verbs::Endpoint;

impl RcChannel {
    pub(super) fn tell(&mut self, what: u8, rail: usize) {
        let endpoint = self.paths[rail].as_ref().map(|it| it.pair.endpoint).unwrap_or_default();
        let generation = self.recoveries[rail].generation();
        let (head, step) = (
            self.head(RECOVERY, Header::default()),
            Step { what, rail: rail as u8, generation, endpoint },
        );
        self.socket.send_in_turn([head.as_bytes(), step.as_bytes()].concat());
    }

    /// Replaces the paths that are wanted anew, once no frame lies in the buffers of the old ones.
    #[inline]
    pub(super) fn recover(&mut self) {
        if self.recoveries.iter().any(Recovery::is_wanted) {
            self.remake_paths();
        }
    }

    #[cold]
    fn remake_paths(&mut self) {
        self.poll_paths();
        if self.inbox.is_ready() || self.inbox.has_gap() || self.lent.is_some() {
            return;
        }
        for rail in 0..self.paths.len() {
            let Some(peer) = self.recoveries[rail].begin() else { continue };
            let (fabric, (completions, token)) = (&self.fabric, &self.reports_to);
            match Path::new(&fabric.rails[rail], &completions[rail], *token, &fabric.settings) {
                Ok(mut path) if self.failure.is_none() => {
                    path.state = State::Reopened;
                    self.paths[rail] = Some(path);
                    self.tell(OPENED, rail);
                    peer.into_iter().for_each(|peer| self.reconnect(rail, peer));
                }
                _ => {
                    self.recoveries[rail].on_lost();
                    self.tell(CLOSED, rail);
                }
            }
        }
    }

    fn reconnect(&mut self, rail: usize, peer: Endpoint) {
        let Some(path) = &mut self.paths[rail] else { return };
        path.state = State::Reconnected;
        match path.pair.connect(peer, &self.fabric.settings) {
            Ok(()) => self.tell(READY, rail),
            Err(cause) => self.lose(rail, Some(cause)),
        }
    }

    /// # Safety
    /// `payload` is readable.
    pub(super) unsafe fn take_step(&mut self, payload: Span) -> Result<()> {
        // SAFETY: passed on to the caller.
        let step = unsafe { payload.split::<Step>() }.filter(|_| self.connected);
        let (Step { what, rail, generation, endpoint }, _) = step
            .ok_or_else(|| error!(Protocol, "the peer sent a garbled step of a rail's recovery"))?;
        let rail = usize::from(rail);
        let Some(recovery) = self.recoveries.get_mut(rail) else { return Ok(()) };
        let (ours, path) = (recovery.generation(), self.paths[rail].as_mut());
        match (what, path) {
            (OPENED, _) if generation > ours => {
                recovery.follow(generation, endpoint);
                self.lose(rail, None);
            }
            (CLOSED, _) if generation > ours => recovery.pass_over(generation),
            _ if generation != ours => {}
            (OPENED, Some(path)) if path.state == State::Reopened => self.reconnect(rail, endpoint),
            (READY, Some(path)) if path.state == State::Reconnected => self.probe(rail),
            (CLOSED, _) => self.lose(rail, None),
            _ => {}
        }
        Ok(())
    }
}
