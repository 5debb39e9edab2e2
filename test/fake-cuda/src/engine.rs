//! Runs queued work, late.
//!
//! An operation runs once those it follows have finished and its delay has passed. Waiting for an
//! operation waives the delay of it and of those it follows, and of nothing else, so a missing
//! synchronisation shows as stale data. Work runs outside the driver's lock, on the engine's thread
//! or on a thread that is asking about it.

use crate::driver::{Driver, Guard, Handle, driver, setting};
use crate::id::Ids;
use crate::status::{Error, Outcome, require};
use std::collections::BTreeMap;
use std::sync::{Condvar, LazyLock, Once};
use std::time::{Duration, Instant};

/// Operations are numbered from 1 in the order they were queued; 0 is one that has finished.
pub type Ticket = usize;

pub static DELAY: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_micros(setting("FAKE_CUDA_DELAY_US", 100) as u64));
static ONE_HARDWARE_QUEUE: LazyLock<bool> =
    LazyLock::new(|| setting("CUDA_DEVICE_MAX_CONNECTIONS", 8) == 1);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
static CHANGED: Condvar = Condvar::new();

pub enum Work {
    /// Only orders other work.
    Marker,
    Device(Box<dyn FnOnce() + Send>),
    /// The application's code, which may block.
    Host(Box<dyn FnOnce() + Send>),
    Until(Box<dyn Fn() -> bool + Send>),
}

struct Operation {
    context: Handle,
    follows: Vec<Ticket>,
    due: Instant,
    /// Absent while it runs.
    work: Option<Work>,
}

#[derive(Default)]
pub struct Queue(BTreeMap<Ticket, Operation>);

impl Queue {
    pub fn is_pending(&self, ticket: Ticket) -> bool {
        self.0.contains_key(&ticket)
    }

    fn unblocked(&self) -> impl Iterator<Item = (&Ticket, &Operation)> {
        self.0.iter().filter(|(_, operation)| {
            operation.work.is_some()
                && !operation.follows.iter().any(|&ticket| self.is_pending(ticket))
        })
    }

    fn take_ready(&mut self) -> Option<(Ticket, Work)> {
        let now = Instant::now();
        let (&ticket, _) = self.unblocked().find(|(_, operation)| match &operation.work {
            Some(Work::Until(condition)) => condition(),
            _ => operation.due <= now,
        })?;
        Some((ticket, self.0.get_mut(&ticket)?.work.take()?))
    }

    fn hurry(&mut self, ticket: Ticket) {
        let (mut wanted, now) = (std::collections::BTreeSet::from([ticket]), Instant::now());
        while let Some(ticket) = wanted.pop_last() {
            if let Some(operation) = self.0.get_mut(&ticket) {
                operation.due = now;
                wanted.extend(&operation.follows);
            }
        }
    }

    pub fn submit(
        &mut self,
        ids: &mut Ids,
        context: Handle,
        mut follows: Vec<Ticket>,
        delay: Duration,
        work: Work,
    ) -> Ticket {
        if *ONE_HARDWARE_QUEUE {
            let latest = self.0.iter().rfind(|(_, operation)| operation.context == context);
            follows.extend(latest.map(|(&ticket, _)| ticket));
        }
        let (ticket, due) = (ids.next(), Instant::now() + delay);
        self.0.insert(ticket, Operation { context, follows, due, work: Some(work) });
        CHANGED.notify_all();
        ticket
    }

    /// A marker that follows everything queued in a context.
    fn mark_context(&mut self, ids: &mut Ids, context: Handle) -> Ticket {
        let queued = self.0.iter().filter(|(_, operation)| operation.context == context);
        let follows = queued.map(|(&ticket, _)| ticket).collect();
        self.submit(ids, context, follows, Duration::ZERO, Work::Marker)
    }
}

fn retire(ticket: Ticket) -> Guard {
    let mut driver = driver().unwrap();
    driver.queue.0.remove(&ticket);
    CHANGED.notify_all();
    driver
}

/// Runs everything that is ready now.
fn advance(mut driver: Guard) -> Guard {
    while let Some((ticket, work)) = driver.queue.take_ready() {
        if let Work::Host(function) = work {
            std::thread::spawn(move || {
                function();
                drop(retire(ticket));
            });
            continue;
        }
        drop(driver);
        if let Work::Device(function) = work {
            function();
        }
        driver = retire(ticket);
    }
    driver
}

fn sleep(driver: Guard) -> Guard {
    let next = driver.queue.unblocked().map(|(_, operation)| match operation.work {
        Some(Work::Until(_)) => POLL_INTERVAL,
        _ => operation.due.saturating_duration_since(Instant::now()),
    });
    match next.min() {
        Some(timeout) => CHANGED.wait_timeout(driver, timeout).unwrap().0,
        None => CHANGED.wait(driver).unwrap(),
    }
}

pub fn query(driver: Guard, ticket: Ticket) -> Outcome {
    require(!advance(driver).queue.is_pending(ticket), Error::NotReady)
}

pub fn finish(mut driver: Guard, ticket: Ticket) -> Guard {
    driver.queue.hurry(ticket);
    loop {
        driver = advance(driver);
        if !driver.queue.is_pending(ticket) {
            return driver;
        }
        driver = sleep(driver);
    }
}

pub fn finish_context(mut driver: Guard, context: Handle) -> Guard {
    let Driver { queue, ids, .. } = &mut *driver;
    let ticket = queue.mark_context(ids, context);
    finish(driver, ticket)
}

/// As [`finish_context`], for a call that keeps the context's lock meanwhile.
pub fn finish_holding(driver: Guard, context: Handle) -> Guard {
    let mut driver = admitted(driver, &[context]);
    driver.contexts.hold(context);
    driver = finish_context(driver, context);
    driver.contexts.release_hold(context);
    CHANGED.notify_all();
    driver
}

/// Waits for the locks of `contexts`.
pub fn admitted(driver: Guard, contexts: &[Handle]) -> Guard {
    CHANGED.wait_while(driver, |driver| driver.contexts.is_any_held(contexts)).unwrap()
}

/// The driver, for a call that takes the current context's lock.
pub fn entered() -> Outcome<Guard> {
    let driver = driver()?;
    let context = driver.contexts.current()?;
    Ok(admitted(driver, &[context]))
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        std::thread::spawn(|| {
            let mut driver = driver().unwrap();
            loop {
                driver = sleep(advance(driver));
            }
        });
    });
}
