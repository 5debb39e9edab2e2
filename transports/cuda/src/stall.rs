//! Driver calls that stall a context, made only when they cannot deadlock.
//!
//! `cuIpcCloseMemHandle`, `cuMemHostUnregister`, `cuCtxSetFlags` and loading a module wait for all queued
//! work, and hold up every other thread's copies meanwhile. If that work waits for a message, nothing moves again. So
//! they run only while there is no [`Veto`] and the default stream, which follows the blocking ones, is idle.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ucs::lock;

use crate::context::{Bound, Context};
use crate::driver::{LEGACY_STREAM, is_capturing, is_idle};

const RETRY: Duration = Duration::from_millis(5);

/// How many vetoes there are. It is held throughout a stalling call, so that none is added.
static VETOES: Mutex<usize> = Mutex::new(0);
/// The releases that had to wait. It is `Some` while a thread is retrying them.
static WAITING: Mutex<Option<Vec<Release>>> = Mutex::new(None);

/// While one of these exists, no stalling call is made. Each shut gate has one, and so has whatever
/// kernels may wait for.
pub struct Veto(());

impl Veto {
    pub(crate) fn new() -> Self {
        *lock(&VETOES) += 1;
        Self(())
    }
}

impl Drop for Veto {
    fn drop(&mut self) {
        *lock(&VETOES) -= 1;
    }
}

/// Whether the bound context's default stream has work left. One that has failed runs nothing more.
pub fn is_busy(_bound: &Bound) -> bool {
    // SAFETY: a context is current.
    unsafe { is_capturing(LEGACY_STREAM) == Ok(true) || is_idle(LEGACY_STREAM) == Ok(false) }
}

/// Runs `action` if the bound context is quiet.
pub fn if_quiet<T>(bound: &Bound, action: impl FnOnce() -> T) -> Option<T> {
    let vetoes = lock(&VETOES);
    (*vetoes == 0 && !is_busy(bound)).then(action)
}

struct Release {
    context: Arc<Context>,
    action: Box<dyn FnMut() + Send>,
}

impl Release {
    /// Whether it is done with. A context that is gone took the resource with it.
    fn attempt(&mut self) -> bool {
        !self.context.is_alive()
            || self
                .context
                .bind()
                .map_or(true, |bound| if_quiet(&bound, &mut self.action).is_some())
    }
}

/// Calls `action` once with `context` current: now if it is quiet, else as soon as it is.
pub fn release(context: Arc<Context>, action: impl FnMut() + Send + 'static) {
    let mut release = Release { context, action: Box::new(action) };
    if release.attempt() {
        return;
    }
    let mut waiting = lock(&WAITING);
    if waiting.is_none()
        && let Err(error) = ucs::os::thread::spawn("ucr-cuda-release", retry)
    {
        ucs::log!(Warn, "some GPU memory stays mapped: {error}");
        return std::mem::forget(release);
    }
    waiting.get_or_insert_default().push(release);
}

fn retry() {
    loop {
        std::thread::sleep(RETRY);
        let mut releases = lock(&WAITING).replace(Vec::new()).unwrap_or_default();
        releases.retain_mut(|release| !release.attempt());
        let mut waiting = lock(&WAITING);
        releases.extend(waiting.take().unwrap_or_default());
        if releases.is_empty() {
            return;
        }
        *waiting = Some(releases);
    }
}
