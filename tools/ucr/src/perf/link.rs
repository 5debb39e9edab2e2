//! A worker and its connection to the peer: waiting without hanging, and keeping in step.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ucp::raw::{Completion, Data, EndpointId, Match, Outcome, Started};
use ucp::{Address, Context, Worker};
use ucs::{Error, Result, Settings, error};

use super::control::{self, Control};

/// Marks the tag of a message that keeps the ends in step. The rest of the tag is its content.
const STEP: u64 = 1 << 63;
/// How long a wait lasts between looks at the control socket.
const TICK: Duration = Duration::from_millis(10);

/// Counts the operations that have ended. Only the thread that progresses the worker changes it.
#[derive(Default)]
pub struct Tally {
    ended: AtomicUsize,
    last_tag: AtomicU64,
    failure: OnceLock<Error>,
}

impl Tally {
    /// The tally must live until the completion has run.
    pub fn completion(&self) -> Option<Completion> {
        unsafe fn notify(tally: *mut (), outcome: Outcome) {
            // SAFETY: a link keeps its tallies until its worker has shut down.
            unsafe { &*tally.cast::<Tally>() }.end(outcome);
        }
        // SAFETY: as above.
        Some(unsafe { Completion::new(notify, std::ptr::from_ref(self).cast_mut().cast()) })
    }

    #[inline(always)]
    pub fn start(&self, started: Started) {
        if let Started::Done(outcome) = started {
            self.end(outcome);
        }
    }

    #[inline(always)]
    pub fn end(&self, outcome: Outcome) {
        self.ended.store(self.ended() + 1, Relaxed);
        self.last_tag.store(outcome.tag, Relaxed);
        if let Err(error) = outcome.result {
            let _ = self.failure.set(error);
        }
    }

    #[inline(always)]
    pub fn ended(&self) -> usize {
        self.ended.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Tallies {
    /// Operations that this end began.
    pub started: Tally,
    /// Messages from the peer.
    pub received: Tally,
    /// Everything that is waited for at once.
    single: Tally,
}

pub struct Link {
    /// First, so that its completions have run before the tallies go.
    pub worker: Worker,
    pub peer: EndpointId,
    pub tallies: Arc<Tallies>,
    /// `None` when the worker is its own peer.
    control: Option<Control>,
}

impl Link {
    pub fn open(settings: &Settings, control: Control) -> Result<Self> {
        let meet = || {
            let worker = Context::with_settings(settings.clone())?.worker()?;
            let version = env!("CARGO_PKG_VERSION");
            control.send(&json!({"ucr perf": version, "address": worker.address().to_bytes()}))?;
            let hello = control.receive(settings.network_timeout)?;
            if hello["ucr perf"] != version {
                return Err(control::foreign());
            }
            let address = Address::from_bytes(&control::bytes(&hello["address"])?)?;
            let peer = worker.enter().endpoint(&address)?;
            Ok((worker, peer))
        };
        let (worker, peer) = meet().map_err(|cause| control.give_up(cause))?;
        Ok(Self { worker, peer, tallies: Arc::default(), control: Some(control) })
    }

    pub fn to_myself(settings: &Settings) -> Result<Self> {
        let worker = Context::with_settings(settings.clone())?.worker()?;
        let peer = worker.enter().endpoint(worker.address())?;
        Ok(Self { worker, peer, tallies: Arc::default(), control: None })
    }

    pub fn is_to_myself(&self) -> bool {
        self.control.is_none()
    }

    fn timeout(&self) -> Duration {
        self.worker.context().settings().network_timeout
    }

    pub fn send(&self, message: &Value) -> Result<()> {
        self.control.as_ref().map_or(Ok(()), |control| control.send(message))
    }

    /// The peer's next control message; null if there is no peer.
    pub fn receive(&self) -> Result<Value> {
        self.control.as_ref().map_or(Ok(Value::Null), |control| control.receive(self.timeout()))
    }

    /// Tells the peer that there are no more trials.
    pub fn dismiss(self) -> Result<()> {
        self.send(&Value::Null)
    }

    /// Ends every operation, so that their buffers can go. Returns the first cause on either end.
    pub fn give_up(&self, cause: Error) -> Error {
        let cause = self.control.iter().fold(cause, |cause, control| control.give_up(cause));
        let worker = self.worker.enter();
        worker.release(self.peer, true);
        worker.shut_down();
        cause
    }

    /// Progresses until `is_over`, unless an operation fails or the peer is gone or silent.
    #[inline(always)]
    pub fn wait(&self, is_over: impl Fn() -> bool) -> Result<()> {
        let (mut idle, mut last_look, mut silence) = (0u32, None, Duration::ZERO);
        while !is_over() {
            if self.worker.progress() {
                silence = Duration::ZERO;
            } else {
                idle = idle.wrapping_add(1);
                if idle % 256 == 0 {
                    self.look(&mut last_look, &mut silence)?;
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn look(&self, last: &mut Option<Instant>, silence: &mut Duration) -> Result<()> {
        let now = Instant::now();
        let passed = now - *last.get_or_insert(now);
        if passed < TICK {
            return Ok(());
        }
        // A longer gap means that this process was stopped, which is not the peer's silence.
        (*last, *silence) = (Some(now), *silence + passed.min(TICK * 100));
        self.check()?;
        self.control.iter().try_for_each(Control::check)?;
        self.worker.enter().failure(self.peer).map_or(Ok(()), Err)?;
        if *silence > self.timeout() { Err(control::silent(self.timeout())) } else { Ok(()) }
    }

    /// Fails if any operation has.
    pub fn check(&self) -> Result<()> {
        let Tallies { started, received, single } = &*self.tallies;
        let failure = [started, received, single].into_iter().find_map(|it| it.failure.get());
        failure.cloned().map_or(Ok(()), Err)
    }

    /// Starts an operation with the given completion, and waits for it.
    #[inline(always)]
    pub fn complete(&self, start: impl FnOnce(Option<Completion>) -> Started) -> Result<()> {
        let tally = &self.tallies.single;
        let before = tally.ended();
        tally.start(start(tally.completion()));
        self.wait(|| tally.ended() > before)?;
        self.check()
    }

    /// Sends a number for the peer to [hear](Link::hear).
    pub fn tell(&self, number: usize) -> Result<()> {
        let tag = STEP | number as u64;
        // SAFETY: there is no buffer.
        self.complete(|it| unsafe {
            self.worker.enter().send(self.peer, tag, Data::empty(), false, || it)
        })
    }

    pub fn hear(&self, most: usize) -> Result<usize> {
        let wanted = Match { tag: STEP, mask: STEP, peer: None };
        // SAFETY: there is no buffer.
        self.complete(|it| unsafe { self.worker.enter().receive(wanted, Data::empty(), || it) })?;
        match (self.tallies.single.last_tag.load(Relaxed) & !STEP) as usize {
            number if number <= most => Ok(number),
            number => Err(error!(Protocol, "the peer said {number} where {most} is the most")),
        }
    }
}
