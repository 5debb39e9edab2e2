//! Readiness: a set of descriptors, and the two things that can wake it, an event and an alarm.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::fork::Unshared;
use crate::{OsContext, Result};

/// A set of descriptors, itself readable while one of them has news.
pub struct Poller(Unshared<Set>);

struct Set(Epoll);

impl AsFd for Set {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let open = || Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(Set);
        Unshared::new(open).map(Self).os("create an epoll set")
    }

    fn epoll(&self) -> &Epoll {
        let Set(epoll) = &*self.0;
        epoll
    }

    /// Reports `token` once for each new input or hang-up on `source`, and with `output` also when
    /// it has room again after a write fell short. The reader must drain it before it sleeps.
    pub fn watch(&self, source: impl AsFd, token: u64, output: bool) -> Result<()> {
        let mut flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
        flags.set(EpollFlags::EPOLLOUT, output);
        self.epoll().add(source, EpollEvent::new(flags, token)).os("watch a descriptor")
    }

    /// Makes this set readable for as long as `source` is.
    pub fn follow(&self, source: impl AsFd) -> Result<()> {
        self.epoll().add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0)).os("watch a descriptor")
    }

    /// Stops watching `source`, if it is watched.
    pub fn forget(&self, source: impl AsFd) {
        let _ = self.epoll().delete(source);
    }

    /// The tokens of some descriptors with news. It does not block.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let mut events = [EpollEvent::empty(); 32];
        let count = self.epoll().wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events.into_iter().take(count).map(|event| event.data())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of `sources` is readable, `deadline` passes or a signal arrives, and returns which
/// are readable.
pub fn sleep_on(sources: &[BorrowedFd<'_>], deadline: Option<Instant>) -> Vec<bool> {
    let mut sources: Vec<_> =
        sources.iter().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    // Every caller looks again after waking, so an early return is harmless.
    let _ = ppoll(&mut sources, timeout.map(Into::into), None);
    sources.iter().map(|source| source.any() == Some(true)).collect()
}

/// A descriptor that any thread can make readable.
pub struct Event(Unshared<EventFd>);

impl Event {
    /// An event that is not set.
    pub fn new() -> Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Unshared::new(|| EventFd::from_flags(flags)).map(Self).os("create an eventfd")
    }

    /// Makes it readable.
    pub fn set(&self) {
        // A full counter is readable already.
        let _ = self.0.write(1);
    }

    /// Makes it unreadable, and returns whether it was set.
    pub fn take(&self) -> bool {
        self.0.read().is_ok()
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        self.set();
    }
}

/// A descriptor that becomes readable at a set time.
pub struct Alarm(Unshared<TimerFd>);

impl Alarm {
    /// An alarm that is not set.
    pub fn new() -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = Unshared::new(|| TimerFd::new(ClockId::CLOCK_MONOTONIC, flags));
        timer.map(Self).os("create a timerfd")
    }

    /// Replaces the alarm's time.
    pub fn set(&self, time: Instant) {
        // A delay of zero would switch the timer off.
        let delay = time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        // A timerfd accepts any positive delay, so this fails only in a forked child.
        let _ = self.0.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty());
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
