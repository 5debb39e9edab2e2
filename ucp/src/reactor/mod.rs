//! The worker's poller, clock and timers, and the pace at which a round looks at them.
//!
//! A round polls the channels of the connections that had traffic lately, and makes no system call of its own.
//! Everything else asks for [attention](Reactor::attend_soon), so that a usual round checks one word.

mod clock;
mod descriptors;
mod polled;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ucs::Result;
use ucs::os;
use ucs::slab::Key;

pub use self::clock::Clock;
#[cfg(feature = "simulation")]
pub use self::clock::SIMULATED;
pub use self::descriptors::Descriptors;
use self::polled::Polled;

/// Rounds between looks at the poller while there is work, and idle polls between them without. The
/// second kind of look also offers the processor to whoever shares it.
const BUSY_LOOK: u32 = 4096;
const IDLE_LOOK: i32 = 512;
/// Idle polls after which a burst of short sends counts as over. Its flush would slow a prompt reply.
const LULL: i32 = 64;
/// A poll that is a system call counts as this many.
const KERNEL_POLL: i32 = 32;
/// Polls that are further apart than this come from an event loop, beside whose turn a pause costs little.
const LOOP_TURN: Duration = Duration::from_micros(4);
/// With more channels in the kernel than this, one look at the poller is cheaper than polling them.
const FEW_KERNEL_LINKS: usize = 2;
/// A peer that is quiet for this long is no longer polled, once polling it has cost as much as a doorbell would.
/// So the time that a worker waits for a processor does not count.
pub const SWEEP: Duration = Duration::from_millis(100);
const SWEEP_ROUNDS: u32 = 1024;
/// How long an owner may be away with no need. The worker still has memory to trim, and timers for failures.
pub const DOZE: Duration = Duration::from_millis(100);
/// With more polled peers than this, waking them or being woken by them all costs more than a yield.
const FEW_PEERS: usize = 16;

/// What to do at a set time, and to which transfer, connection or listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Request(Key),
    Close(Key),
    Dial(Key),
    Strangers,
    Accept(Key),
    Trim(Key),
    Mover(Key),
    Refusal(Key),
    Relief,
    Wait(Key),
    Sweep,
    Drain,
}

/// What a descriptor in the worker's poller stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Link,
    Interface,
    Handshake,
    Listener,
    Waker,
    Alarm,
}

impl Source {
    const ALL: [Self; 6] =
        [Self::Link, Self::Interface, Self::Handshake, Self::Listener, Self::Waker, Self::Alarm];
    /// No slab comes near 2^29 slots, so these bits of a key are free.
    const SHIFT: u32 = 29;
}

pub struct Reactor {
    /// Rounds until the next one that gets attention, and from that one until the next look.
    countdown: u32,
    until_look: u32,
    /// What the count of rounds will be when the countdown ends, and the rounds that there had been at the last sweep.
    attention_at: u32,
    swept_at: u32,
    /// Idle polls until the next pause, how many a round counts as, and whether the last was a pause too.
    patience: i32,
    step: i32,
    has_paused: bool,
    gives_way: bool,
    /// When the last pause of the owner's event loop ended, and whether its polls were far apart.
    loop_paused_at: Option<Instant>,
    is_loop_slow: bool,
    polled: Polled,
    /// Whether a message has gone whose flush was left for a lull.
    has_sent: bool,
    /// Connections that may have nothing left to keep them, or whose movers are closing.
    in_review: Vec<Key>,
    kernel_links: usize,
    /// How many parts of the worker have work that must go on if the owner leaves.
    needs: usize,
    was_armed: bool,
    is_sweeping: bool,
    timers: BTreeSet<(Instant, Timer)>,
    alarm_at: Option<Instant>,
    waker: Waker,
    descriptors: Arc<Descriptors>,
}

impl Reactor {
    pub fn new(descriptors: Arc<Descriptors>) -> Self {
        Self {
            countdown: BUSY_LOOK,
            until_look: 0,
            attention_at: BUSY_LOOK,
            swept_at: 0,
            patience: LULL,
            step: 1,
            has_paused: false,
            gives_way: false,
            loop_paused_at: None,
            is_loop_slow: false,
            polled: Polled::default(),
            has_sent: false,
            in_review: Vec::new(),
            kernel_links: 0,
            needs: 0,
            was_armed: false,
            is_sweeping: false,
            timers: BTreeSet::new(),
            alarm_at: None,
            waker: descriptors.wake.clone().into(),
            descriptors,
        }
    }

    pub fn now(&self) -> Instant {
        Clock.now()
    }

    /// What movers and devices use to say that their work has moved.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Reports each new input on `descriptor`, and with `output` also when it has room again.
    pub fn watch(
        &self,
        descriptor: impl AsFd,
        (source, key): (Source, Key),
        output: bool,
    ) -> Result<()> {
        let token = key.to_bits() | (source as u64) << Source::SHIFT;
        self.descriptors.poller.watch(descriptor, token, output)
    }

    pub fn forget(&self, descriptor: impl AsFd) {
        self.descriptors.poller.forget(descriptor);
    }

    /// Some of the sources that have news.
    pub fn ready(&self) -> impl Iterator<Item = (Source, Key)> + use<> {
        let wake = self.descriptors.wake.clone();
        self.descriptors.poller.ready().map(move |token| {
            let source = Source::ALL[(token >> Source::SHIFT & 7) as usize];
            if source == Source::Waker {
                wake.take();
            }
            (source, Key::from_bits(token & !(7 << Source::SHIFT)))
        })
    }

    pub fn set_timer(&mut self, time: Instant, timer: Timer) {
        self.timers.insert((time, timer));
    }

    pub fn cancel_timer(&mut self, time: Instant, timer: Timer) {
        self.timers.remove(&(time, timer));
    }

    pub fn take_timer(&mut self, now: Instant) -> Option<Timer> {
        self.timers.first().filter(|&&(time, _)| time <= now)?;
        self.timers.pop_first().map(|(_, timer)| timer)
    }

    /// Drops every timer, and returns whether there was one.
    #[cfg(test)]
    pub fn clear_timers(&mut self) -> bool {
        !std::mem::take(&mut self.timers).is_empty()
    }

    /// Begins a round, and returns whether it needs [attention](Reactor::attend).
    #[inline(always)]
    pub fn begin_round(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Begins a round's attention, and returns whether it must look at the poller and the clock.
    pub fn attend(&mut self) -> bool {
        let looks = self.until_look == 0 || self.is_crowded();
        let rounds = if self.until_look == 0 { BUSY_LOOK } else { self.until_look };
        self.set_countdown(rounds);
        self.until_look = 0;
        if self.is_crowded() || !self.in_review.is_empty() {
            self.attend_soon();
        }
        looks
    }

    /// Gives the next round attention.
    pub fn attend_soon(&mut self) {
        self.until_look += self.set_countdown(1) - 1;
    }

    /// Has the next round look.
    pub fn look_soon(&mut self) {
        self.set_countdown(1);
        self.until_look = 0;
    }

    /// Sets the rounds until the next attention, and returns how many were left.
    fn set_countdown(&mut self, rounds: u32) -> u32 {
        self.attention_at = self.rounds().wrapping_add(rounds);
        std::mem::replace(&mut self.countdown, rounds)
    }

    fn rounds(&self) -> u32 {
        self.attention_at.wrapping_sub(self.countdown)
    }

    pub fn will_look(&self) -> bool {
        (self.countdown, self.until_look) == (1, 0)
    }

    #[inline(always)]
    pub fn note_work(&mut self) {
        (self.patience, self.has_paused) = (LULL, false);
    }

    /// Ends a round that found nothing, and returns whether it is time for a [pause](Reactor::pause).
    #[inline(always)]
    pub fn note_idle(&mut self) -> bool {
        self.patience -= self.step;
        self.patience <= 0
    }

    /// Has this round, if it finds nothing else, end in a pause that leaves the worker to a thread that is posting.
    pub fn give_way(&mut self) {
        (self.patience, self.gives_way) = (0, true);
    }

    pub fn take_gives_way(&mut self) -> bool {
        std::mem::take(&mut self.gives_way)
    }

    /// Begins a pause, and returns whether it is a long one, and not the first lull after some work.
    pub fn pause(&mut self) -> bool {
        self.patience = if self.has_paused { IDLE_LOOK } else { IDLE_LOOK - LULL };
        std::mem::replace(&mut self.has_paused, true)
    }

    /// Ends a long pause of an event loop that does not sleep. While its polls are far apart, each idle one pauses.
    /// The time since the pause `began` does not count, or pauses would keep a quick loop slow.
    pub fn time_loop(&mut self, began: Instant) {
        let (now, polls) = (Instant::now(), (IDLE_LOOK / self.step).max(1) as u32);
        let last = self.loop_paused_at.replace(now);
        self.is_loop_slow = last.is_some_and(|last| began > last + polls * LOOP_TURN);
        self.set_step();
    }

    /// Notes that the owner means to sleep, and so takes no processor from others.
    pub fn end_loop(&mut self) {
        (self.loop_paused_at, self.is_loop_slow) = (None, false);
        self.set_step();
    }

    #[inline(always)]
    pub fn polled(&mut self) -> &mut Polled {
        &mut self.polled
    }

    /// Counts a round as over if it would find nothing, and be no time for attention or a pause.
    #[inline(always)]
    pub fn pass_idle_round(&mut self, is_idle: impl FnOnce() -> bool) -> bool {
        let passes =
            self.polled.are_quiet() && self.countdown > 1 && self.patience > self.step && is_idle();
        if passes {
            self.begin_round();
            self.note_idle();
            // Polls in quick succession take a line back from a peer that is about to write it.
            std::hint::spin_loop();
        }
        passes
    }

    /// Notes a message whose flush has been left for a lull.
    #[inline(always)]
    pub fn note_send(&mut self) {
        self.has_sent = true;
    }

    pub fn take_sent(&mut self) -> bool {
        std::mem::take(&mut self.has_sent)
    }

    /// Starts to poll a connection.
    pub fn poll(&mut self, connection: Key) {
        self.polled.push(connection);
        self.set_step();
        self.sweep_later();
    }

    pub fn sweep_later(&mut self) {
        if !std::mem::replace(&mut self.is_sweeping, true) {
            self.set_timer(self.now() + SWEEP, Timer::Sweep);
        }
    }

    pub fn stop_polling(&mut self, connection: Key) {
        self.polled.remove(connection);
        self.set_step();
    }

    /// Goes on polling only the connections that pass `test`.
    pub fn keep_polling(&mut self, test: impl FnMut(Key) -> bool) {
        self.polled.retain(test);
        self.set_step();
    }

    /// Returns whether quiet peers have been polled for long enough.
    pub fn begin_sweep(&mut self) -> bool {
        let is_due = self.rounds().wrapping_sub(self.swept_at) >= SWEEP_ROUNDS;
        if is_due {
            self.swept_at = self.rounds();
        }
        is_due
    }

    pub fn has_many_peers(&self) -> bool {
        self.polled.len() > FEW_PEERS
    }

    /// How long many peers may be silent just because they wait for a processor, as this worker does.
    pub fn lag(&self) -> Duration {
        if self.has_many_peers() { self.descriptors.lag.get() } else { Duration::ZERO }
    }

    /// Ends a sweep, after which something else than a connection may be `polled`.
    pub fn swept(&mut self, polled: bool) {
        self.is_sweeping = false;
        if polled || self.polled.len() > 0 {
            self.sweep_later();
        }
    }

    fn set_step(&mut self) {
        self.step = match self.kernel_links {
            _ if self.is_loop_slow => IDLE_LOOK,
            0 => 1 + self.polled.len() as i32 / 4,
            _ => KERNEL_POLL,
        };
    }

    /// Counts channels whose polls are system calls.
    pub fn count_kernel_links(&mut self, change: isize) {
        self.kernel_links = self.kernel_links.saturating_add_signed(change);
        self.set_step();
        self.attend_soon();
    }

    /// Whether those are left to the poller as soon as they are quiet.
    pub fn is_crowded(&self) -> bool {
        self.kernel_links > FEW_KERNEL_LINKS
    }

    /// Notes whether a part of the worker, which keeps `had` for this, `has` work that must go on if the owner leaves.
    #[inline]
    pub fn note_need(&mut self, had: &mut bool, has: bool) {
        if std::mem::replace(had, has) == has {
            return;
        }
        self.needs = if has { self.needs + 1 } else { self.needs - 1 };
        let Descriptors { beacon, service, .. } = &*self.descriptors;
        if self.needs == 0 {
            beacon.put_out();
        } else if has && self.needs == 1 && beacon.light() {
            service.set();
        }
    }

    pub fn review(&mut self, connection: Key) {
        self.in_review.push(connection);
        self.attend_soon();
    }

    pub fn has_reviews(&self) -> bool {
        !self.in_review.is_empty()
    }

    pub fn take_reviews(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.in_review)
    }

    /// Notes that channels are being armed, so that the next round looks and disarms them.
    pub fn begin_arming(&mut self) {
        self.was_armed = true;
        // Arming a peer costs as much as all those polls.
        self.swept_at = self.rounds().wrapping_sub(SWEEP_ROUNDS);
        self.look_soon();
    }

    pub fn take_armed(&mut self) -> bool {
        std::mem::take(&mut self.was_armed)
    }

    /// Has the poller wake for the next timer.
    pub fn set_alarm(&mut self) {
        if let Some(&(time, _)) = self.timers.first()
            && self.alarm_at.replace(time) != Some(time)
        {
            self.descriptors.set_alarm(time);
        }
    }

    pub fn sleep(&self, deadline: Option<Instant>) {
        os::sleep_on(&[self.descriptors.poller.as_fd()], deadline);
    }
}
