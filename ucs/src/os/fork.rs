//! Keeping a forked child away from its parent's connections.
//!
//! A hang-up is how a peer learns of this process's death, and a child's copy of the socket would hide
//! it. A child that read a poller or an event would take its parent's wake-ups. So all of these are
//! listed, and in the child each is replaced by a dead end, on which every call fails at once.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockWriteGuard, Weak};
use std::time::{Duration, Instant};

use super::sanitizer::unseen;
use crate::Result;

/// Something that must hear of a fork before the child can use it.
pub trait ForkHandler: Send + Sync {
    /// Runs in the child, inside `fork`.
    ///
    /// # Safety
    /// The process has no other thread.
    unsafe fn forked(&self);
}

struct Registry {
    descriptors: BTreeSet<RawFd>,
    handlers: Vec<Weak<dyn ForkHandler>>,
}

type Forking = (Option<RwLockWriteGuard<'static, ()>>, MutexGuard<'static, Registry>);

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { descriptors: BTreeSet::new(), handlers: Vec::new() });
static BACKGROUND: RwLock<()> = RwLock::new(());
static FORKS: AtomicU32 = AtomicU32::new(0);
static PROCESS: AtomicU64 = AtomicU64::new(0);

thread_local!(static FORKING: RefCell<Option<Forking>> = const { RefCell::new(None) });

fn hook() {
    static HOOKED: Once = Once::new();
    // SAFETY: the handlers are functions that live as long as the library.
    HOOKED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

fn registry() -> MutexGuard<'static, Registry> {
    hook();
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that is higher in a forked child than it was in the parent.
#[inline]
pub fn fork_generation() -> u32 {
    hook();
    FORKS.load(Relaxed)
}

/// A number that tells this process from every other, across PID namespaces and forks.
pub fn process_id() -> Result<u64> {
    hook();
    let new = super::random_id()?;
    Ok(PROCESS.compare_exchange(0, new, Relaxed, Relaxed).err().unwrap_or(new))
}

/// Has `handler` told of each fork for as long as it lives.
pub fn add_fork_handler(handler: Weak<dyn ForkHandler>) {
    let handlers = &mut registry().handlers;
    unseen(|| {
        handlers.retain(|handler| handler.strong_count() > 0);
        handlers.push(handler);
    });
}

/// Does a short piece of a background thread's `work`, so that no child finds it half done.
pub fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    let _no_fork = BACKGROUND.read();
    work()
}

extern "C" fn before_fork() {
    // The work may need a lock that another library's handler has taken by now.
    let deadline = Instant::now() + Duration::from_secs(1);
    let background = loop {
        match BACKGROUND.try_write() {
            Err(_) if Instant::now() < deadline => std::thread::yield_now(),
            background => break background.ok(),
        }
    };
    let _ = FORKING.try_with(|forking| forking.replace(Some((background, registry()))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    PROCESS.store(0, Relaxed);
    let Ok(Some((_background, registry))) = FORKING.try_with(RefCell::take) else { return };
    let Some(&first) = registry.descriptors.first() else { return };
    // SAFETY: the listed numbers are ours, and each ends up taken, so that its owner can still close
    // it. Closing one first makes room even at the limit. A child has one thread.
    unsafe {
        libc::close(first);
        let dead_end = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for &descriptor in registry.descriptors.iter().filter(|&&it| it != dead_end) {
            libc::dup3(dead_end, descriptor, libc::O_CLOEXEC);
        }
        if !registry.descriptors.contains(&dead_end) {
            libc::close(dead_end);
        }
        registry.handlers.iter().filter_map(Weak::upgrade).for_each(|handler| handler.forked());
    }
}

/// A descriptor that a forked child does not share.
#[derive(Debug)]
pub(super) struct Unshared<T: AsFd>(ManuallyDrop<T>);

impl<T: AsFd> Unshared<T> {
    pub fn new<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let mut registry = registry();
        let opened = open()?;
        unseen(|| registry.descriptors.insert(opened.as_fd().as_raw_fd()));
        Ok(Self(ManuallyDrop::new(opened)))
    }
}

impl<T: AsFd> Deref for Unshared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        let mut registry = registry();
        unseen(|| registry.descriptors.remove(&self.0.as_fd().as_raw_fd()));
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
