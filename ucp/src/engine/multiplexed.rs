//! The worker's side of transports whose interface says which connections have work.

use ucs::slab::Key;

use super::{Engine, PeerId};

impl Engine {
    /// Has the interfaces polled until a sweep finds that they have been quiet.
    pub fn wake_interfaces(&mut self) {
        (self.interfaces.polled, self.interfaces.heard) = (true, true);
        self.start_sweeping();
    }

    /// Leaves idle links to their interface, and has this round serve those that it reports.
    #[inline(never)]
    pub fn poll_interfaces(&mut self) {
        self.active.retain(|peer| {
            let link = self.peers.get_mut(peer.0).and_then(|peer| peer.link.as_mut());
            let Some(link) = link.filter(|link| link.active) else { return false };
            self.interfaces.heard |= link.multiplexed;
            let is_idle = !link.dirty && !link.moving && !link.in_burst && link.pulls.is_empty();
            link.active = !(link.multiplexed && is_idle && link.channel.arm(link.full));
            link.active
        });
        let mut ready = std::mem::take(&mut self.interfaces.ready);
        self.interfaces.multiplexed().for_each(|interface| interface.poll(&mut ready));
        for peer in ready.drain(..).map(|token| PeerId(Key::from_bits(token))) {
            let Some(link) = self.link(peer) else { continue };
            link.channel.notified();
            self.stir_movers(peer);
            self.interfaces.heard = true;
        }
        self.interfaces.ready = ready;
    }

    /// Returns whether the interfaces need not be polled.
    pub fn arm_interfaces(&mut self) -> bool {
        !self.interfaces.polled || self.interfaces.multiplexed().all(|interface| interface.arm())
    }
}
