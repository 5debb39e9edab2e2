//! One peer's turn in a round.

use uct::Shortcuts;

use super::peer::Link;
use super::{Engine, PeerId};
use crate::tag::is_short;

/// Frames taken from one peer before the next has its turn.
pub const BATCH: usize = 64;

impl Engine {
    /// Takes in one peer's frames, sends what waits for it, and returns whether there was any of either.
    #[inline(always)]
    pub fn serve(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id.0) else { return false };
        let Some(link) = peer.link.as_deref_mut() else { return false };
        let Some(channel) = link.channel.shortcuts() else { return self.take_frames(id) };
        if !channel.is_quiet() {
            return self.fill_receives(id);
        }
        if link.in_burst && self.pace.is_lull() {
            link.end_burst();
        }
        (link.moving || link.dirty) && self.move_and_pump(id)
    }

    /// Handles a batch of frames, whatever they are, and then sends. Reading stops at a message that
    /// takes the last receive: the application is waiting for it, and will post for the next ones before
    /// they have to be copied aside.
    #[inline(never)]
    pub fn take_frames(&mut self, id: PeerId) -> bool {
        let mut worked = false;
        for _ in 0..BATCH {
            let Some(link) = self.link(id) else { return worked };
            let Some(received) = link.channel.receive().transpose() else { break };
            (link.heard, link.silent_since, worked) = (true, None, true);
            let was_last = match received {
                Ok(ref frame) if is_short(frame) && link.inflow.is_none() => {
                    self.on_short_tagged(id, frame.header.word, frame.payload)
                }
                Ok(ref frame) => self.handle(id, frame).map(|()| false),
                Err(error) => Err(error),
            };
            match was_last {
                Ok(false) => {}
                Ok(true) => break,
                Err(error) => {
                    self.link_ended(id, &error);
                    return true;
                }
            }
        }
        let has_output = |link: &mut Link| link.moving || link.dirty || (link.in_burst && !worked);
        (self.link(id).is_some_and(has_output) && self.move_and_pump(id)) || worked
    }
}
