//! One round of work, and preparing to sleep.
//!
//! A round polls the channels of *active* peers and makes no system call of its own. Now and then it
//! also looks at the poller and the clock: for new connections, for quiet peers that have rung, and
//! for timers.

use std::time::{Duration, Instant};

use ucs::slab::Key;

use super::request::State;
use super::{Engine, PeerId, Source, Timer};

/// Rounds between looks at the poller while there is work, and idle polls between them without. The
/// second kind of look also offers the processor to whoever shares it.
const BUSY_LOOK: u32 = 4096;
const IDLE_LOOK: u32 = 512;
/// Idle polls after which a burst of short sends counts as over.
const LULL: u32 = 64;
/// A poll that is a system call counts as this many.
const KERNEL_POLL: u32 = 32;
/// With more channels in the kernel than this, one look at the poller is cheaper than polling them.
const FEW_KERNEL_LINKS: usize = 2;
/// A peer that is quiet for this long is no longer polled.
const SWEEP: Duration = Duration::from_millis(100);

/// How recently there was work, which decides when to look further.
#[derive(Default)]
pub struct Pace {
    rounds: u32,
    idle: u32,
    /// Whether the next round must look, and whether it follows a sleep.
    pub look: bool,
    armed: bool,
    sweeping: bool,
    alarm: Option<Instant>,
    should_yield: bool,
}

impl Pace {
    #[inline(always)]
    pub fn note_work(&mut self) {
        (self.idle, self.should_yield) = (0, false);
    }

    /// Whether it is time to flush a shortcut's burst. That only matters if its reader fell asleep at the
    /// very moment of the send, and it slows a prompt reply. So it waits a little.
    #[inline(always)]
    pub fn is_lull(&self) -> bool {
        self.idle >= LULL
    }

    /// Whether the caller of an idle round should yield, once it has let go of the lock.
    #[inline(always)]
    pub fn take_yield(&mut self) -> bool {
        self.should_yield && std::mem::take(&mut self.should_yield)
    }
}

impl Engine {
    /// Does what can be done now, and returns whether that was anything.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.pace.rounds = self.pace.rounds.wrapping_add(1);
        let crowded = self.kernel_links > FEW_KERNEL_LINKS;
        let pace = &self.pace;
        let look =
            pace.look || crowded || pace.rounds.is_multiple_of(BUSY_LOOK) || pace.idle >= IDLE_LOOK;
        let mut worked = look && self.look();
        if self.interfaces.polled {
            self.poll_interfaces();
        }
        let mut index = 0;
        while let Some(&peer) = self.active.get(index) {
            worked |= self.serve(peer);
            index += 1;
        }
        if !(self.waiting.is_empty() && self.in_review.is_empty()) {
            worked |= self.tend();
        }
        if worked {
            self.pace.note_work();
        } else {
            let polls = if self.kernel_links > 0 { KERNEL_POLL } else { 1 + index as u32 / 4 };
            self.pace.idle = self.pace.idle.wrapping_add(polls);
        }
        worked
    }

    #[inline(never)]
    pub fn move_and_pump(&mut self, id: PeerId) -> bool {
        let moved = self.link(id).is_some_and(|link| link.moving) && self.run_movers(id);
        moved | self.pump(id)
    }

    /// Polls the requests that wait for a device, and reviews idle peers.
    #[inline(never)]
    fn tend(&mut self) -> bool {
        let mut waiting = std::mem::take(&mut self.waiting);
        let before = waiting.len();
        waiting.retain(|&id| match self.requests.get(id).map(|request| request.state) {
            Some(State::Draining) => !self.drain(id),
            Some(State::Wanted) => !self.offer_when_ready(id),
            Some(State::Matched) => !self.fetch_when_ready(id),
            _ => false,
        });
        let mut worked = waiting.len() < before;
        waiting.append(&mut self.waiting);
        self.waiting = waiting;
        for peer in std::mem::take(&mut self.in_review) {
            worked |= self.review(peer);
        }
        worked
    }

    #[inline(never)]
    fn look(&mut self) -> bool {
        let pace = &mut self.pace;
        if pace.idle >= IDLE_LOOK {
            (pace.idle, pace.should_yield) = (0, true);
        }
        pace.look = false;
        let woke = std::mem::take(&mut pace.armed);
        let crowded = self.kernel_links > FEW_KERNEL_LINKS;
        self.active.retain(|peer| {
            let link = self.peers.get_mut(peer.0).and_then(|peer| peer.link.as_mut());
            let Some(link) = link.filter(|link| link.active) else { return false };
            link.end_burst();
            if woke {
                link.channel.disarm();
            } else if crowded
                && link.kernel
                && !link.dirty
                && !link.moving
                && link.channel.arm(false)
            {
                link.active = false;
            }
            link.active
        });
        let mut worked = false;
        for token in self.poller.ready() {
            worked |= self.on_ready(token);
        }
        let now = Instant::now();
        while let Some(&(_, timer)) = self.timers.first().filter(|&&(time, _)| time <= now) {
            self.timers.pop_first();
            self.on_timer(timer, now);
        }
        worked | self.take_over_from_silent_senders(now)
    }

    fn on_ready(&mut self, token: u64) -> bool {
        match Source::of(token) {
            (Source::Link, key) => {
                let Some(link) = self.link(PeerId(key)) else { return false };
                link.channel.notified();
                self.touch(PeerId(key));
                return false;
            }
            (Source::Interface, _) => {
                self.interfaces.multiplexed().for_each(|interface| interface.notified());
                self.wake_interfaces();
                return false;
            }
            (Source::Handshake, key) => self.on_handshake(key),
            (Source::Listener, key) => self.on_listener(key),
            (Source::Alarm, _) => return false,
            (Source::Waker, _) => {
                self.wake_event.take();
                let has_moved = |peer: &super::peer::Peer| {
                    peer.link.as_ref().is_some_and(|link| link.has_moved)
                };
                for key in self.peers.keys_where(has_moved) {
                    self.stir_movers(PeerId(key));
                }
            }
        }
        // The next step of a handshake is usually not far behind.
        self.pace.look = true;
        true
    }

    fn on_timer(&mut self, timer: Timer, now: Instant) {
        let peer = |bits| PeerId(Key::from_bits(bits));
        match timer {
            Timer::Request(id) => {
                let id = Key::from_bits(id);
                self.requests[id].rare().late = true;
                self.cancel(id);
            }
            Timer::Close(id) => self.close_overdue(Key::from_bits(id)),
            Timer::Dial(id) => self.dial(peer(id), now),
            Timer::Strangers => self.strangers_overdue(now),
            Timer::Accept(id) => self.on_listener(Key::from_bits(id)),
            Timer::Mover(id) => {
                if let Some(link) = self.link(peer(id)) {
                    link.move_at = None;
                    self.stir_movers(peer(id));
                }
            }
            Timer::Trim(id) => {
                let Some(link) = self.link(peer(id)) else { return };
                link.trim_at = link.channel.trim(now).or(link.active.then(|| now + SWEEP));
                let next = link.trim_at.map(|time| (time, timer));
                self.timers.extend(next);
            }
            Timer::Sweep => self.sweep(now),
            Timer::Drain => self.drain_channels(now),
        }
    }

    /// Starts polling a link.
    #[inline(never)]
    pub fn activate(&mut self, id: PeerId) {
        let Some(link) = self.peers[id.0].link.as_mut() else { return };
        link.channel.disarm();
        link.active = true;
        if link.trim_at.is_none() {
            self.timers.insert((
                *link.trim_at.insert(Instant::now() + SWEEP),
                Timer::Trim(id.0.to_bits()),
            ));
        }
        if link.multiplexed {
            self.wake_interfaces();
        }
        self.start_sweeping();
        self.active.push(id);
    }

    pub fn start_sweeping(&mut self) {
        if !std::mem::replace(&mut self.pace.sweeping, true) {
            self.timers.insert((Instant::now() + SWEEP, Timer::Sweep));
        }
    }

    /// Stops polling the peers that have been quiet since the last sweep.
    fn sweep(&mut self, now: Instant) {
        self.active.retain(|peer| {
            let Some(link) = self.peers.get_mut(peer.0).and_then(|peer| peer.link.as_mut()) else {
                return false;
            };
            let has_work = link.moving || !link.pulls.is_empty() || (link.dirty && !link.full);
            let busy = std::mem::take(&mut link.heard) || has_work;
            link.active = busy || !link.channel.arm(link.full);
            // A link that waits for room is touched again when it rings.
            link.dirty &= link.active;
            link.active
        });
        self.interfaces.polled =
            std::mem::take(&mut self.interfaces.heard) || !self.arm_interfaces();
        self.pace.sweeping = !self.active.is_empty() || self.interfaces.polled;
        self.timers.extend(self.pace.sweeping.then_some((now + SWEEP, Timer::Sweep)));
    }

    /// Whether a send has stopped because only the owner may pack its data.
    pub fn needs_owner(&self) -> bool {
        let mut links = self.active.iter().filter_map(|peer| self.peers.get(peer.0)?.link.as_ref());
        links.any(|link| !link.full && !link.stalled && !link.pushes.is_empty())
    }

    /// Prepares for the poller to be slept on. On `false` there is more to do first.
    pub fn arm(&mut self) -> bool {
        self.pace.look = true;
        if self.progress() || self.pace.look || !self.in_review.is_empty() {
            return false;
        }
        let mut waiting = self.waiting.iter();
        if !waiting.all(|&id| {
            self.requests.get_mut(id).is_none_or(|request| request.data.wake(&self.waker))
        }) {
            return false;
        }
        (self.pace.armed, self.pace.look) = (true, true);
        for peer in &self.active {
            let Some(link) = self.peers.get_mut(peer.0).and_then(|peer| peer.link.as_mut()) else {
                continue;
            };
            // What is left of a dirty link waits for room, or for the owner to pack it.
            let busy = link.moving || (link.stalled && !link.full) || !link.pulls.is_empty();
            if busy
                || (link.dirty && !link.full && link.pushes.is_empty())
                || !link.channel.arm(link.full)
            {
                return false;
            }
        }
        if !self.arm_interfaces() {
            return false;
        }
        if let Some(&(time, _)) = self.timers.first()
            && self.pace.alarm.replace(time) != Some(time)
        {
            self.alarm.set(time);
        }
        true
    }
}
