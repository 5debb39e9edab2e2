//! A word of memory that tells when a channel is worth asking.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A word that stays as it is until its channel has something to receive.
#[derive(Clone, Copy)]
pub struct Watch {
    word: *const AtomicU32,
    quiet: u32,
}

// SAFETY: the word is atomic.
unsafe impl Send for Watch {}

static ZERO: AtomicU32 = AtomicU32::new(0);

impl Watch {
    /// One that is never quiet.
    pub const ENDED: Self = Self { word: &ZERO, quiet: 1 };

    /// Watches `word` for any other value than `quiet`.
    #[inline(always)]
    pub fn new(word: &AtomicU32, quiet: u32) -> Self {
        Self { word, quiet }
    }

    /// Makes it [`Watch::ENDED`].
    #[inline(always)]
    pub fn end(&mut self) {
        *self = Self::ENDED;
    }

    /// Whether its channel still has nothing.
    ///
    /// # Safety
    /// It has ended, or its channel has not been asked to receive, closed or dropped since it was made.
    #[inline(always)]
    pub unsafe fn is_quiet(&self) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { &*self.word }.load(Relaxed) == self.quiet
    }
}
