//! A channel's path of datagrams, which carries its frames while it has no connected queue pair.
//!
//! Silence there proves nothing, as only a peer that runs can answer. So the path is given up quietly and made
//! again on the next rail, while the socket stands in. Once every rail has been silent, connected queue pairs are
//! made whatever the limit, and those tell whether the rails have failed.

use std::collections::VecDeque;
use std::time::Instant;

use ucs::{Result, error};

use super::packet::LONGEST;
use super::recovery::{CLOSED, DATAGRAMS, OPENED, Step};
use crate::datagram::{Link, News};
use crate::fabric::Fabric;
use crate::queues::Queues;
use crate::verbs::Endpoint;

#[derive(Default)]
pub struct DatagramPath {
    link: Option<Link>,
    /// That of a channel which is closing. It only goes on with what it had been given.
    closing: Option<Link>,
    /// It tells the makings apart, and chooses the rail.
    generation: u32,
    is_proven: bool,
    /// How many makings in a row were given up.
    losses: usize,
}

impl DatagramPath {
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn is_open(&self) -> bool {
        self.link.is_some()
    }

    #[inline]
    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.link.as_ref().is_some_and(Link::has_news)
    }

    /// Whether it has been tried in vain on each of so many `rails`.
    pub fn has_failed_on_all(&self, rails: usize) -> bool {
        self.losses > rails
    }

    pub fn reset_losses(&mut self) {
        self.losses = 0;
    }

    /// What tells the peer that this generation has been opened, or else given up.
    pub fn step(&self) -> Step {
        let (what, generation) = (if self.is_open() { OPENED } else { CLOSED }, self.generation);
        let (endpoint, link) = self.link.as_ref().map(Link::name).unwrap_or_default();
        Step { what, rail: DATAGRAMS, generation, endpoint, link, is_needed: 0 }
    }

    /// Begins a `generation` of a path that has stopped, on one of the channel's `rails`.
    pub fn open(
        &mut self,
        (generation, rails): (u32, &[u8]),
        (fabric, queues): (&Fabric, &Queues),
        token: uct::Token,
    ) -> Result<()> {
        self.generation = generation;
        let place = (generation.wrapping_sub(1) as usize).checked_rem(rails.len());
        let rail = rails[place.ok_or_else(|| error!(Unreachable, "the ends share no rail"))?];
        fabric.rail(rail).live_port()?;
        self.link = Some(queues.datagrams(rail).link(token, LONGEST, &fabric.settings)?);
        Ok(())
    }

    /// The peer has given up this `generation` of a path that has stopped.
    pub fn skip_generation(&mut self, generation: u32) {
        (self.generation, self.losses) = (generation, self.losses + 1);
    }

    /// Connects it, and sends the `state` in a full datagram: a switch may drop only the long ones.
    pub fn connect(&mut self, peer: (Endpoint, u64), state: &[u8], fabric: &Fabric) -> Result<()> {
        let Some(link) = self.link.as_mut().filter(|it| it.room() == 0) else { return Ok(()) };
        link.connect(peer, &fabric.settings)?;
        let mut probe = state.to_vec();
        probe.resize(link.room(), 0);
        link.send(probe, Instant::now());
        Ok(())
    }

    /// Sends a packet on a path that is proven.
    pub fn send(&self, packet: Vec<u8>, now: Instant) {
        self.link.as_ref().expect("it is proven").send(packet, now);
    }

    pub fn poll(&self) -> Option<News> {
        self.link.as_ref().map(Link::poll)
    }

    pub fn on_proven(&mut self) {
        (self.is_proven, self.losses) = (true, 0);
    }

    pub fn on_lost(&mut self) {
        self.losses += 1;
    }

    /// Without the socket it cannot be made again, so it bears a longer silence.
    pub fn extend_timeout(&self) {
        self.link.iter().for_each(Link::extend_timeout);
    }

    /// Ends its use, and returns the packets that may not have arrived and are `needed`. It goes on trying with those.
    pub fn close(&mut self, needed: impl Fn(&Vec<u8>) -> bool) -> Vec<Vec<u8>> {
        self.is_proven = false;
        let Some(link) = self.link.take() else { return Vec::new() };
        let packets = Vec::from_iter(link.unconfirmed().into_iter().filter(needed));
        self.closing = (!packets.is_empty()).then_some(link);
        packets
    }

    /// Whether it is still doing that.
    pub fn is_closing(&self) -> bool {
        self.closing.as_ref().is_some_and(Link::is_delivering)
    }

    /// Returns the packets that have come, and those that may not have arrived.
    pub fn stop(&mut self) -> (VecDeque<Vec<u8>>, Vec<Vec<u8>>) {
        self.is_proven = false;
        self.link.take().map(Link::stop).unwrap_or_default()
    }
}
