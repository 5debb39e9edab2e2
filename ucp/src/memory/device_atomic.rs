//! An atomic on device memory: the word is copied to the host, changed there, and copied back.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use ucs::{Result, Span, lock};
use uct::{Allocation, Device, Pending, Piece};

use super::Atomic;

/// The eight-byte words that some worker is changing.
static CHANGING: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub struct DeviceAtomic {
    device: Arc<dyn Device>,
    word: Span,
    /// `None` once it has been applied.
    atomic: Option<Atomic>,
    old: Span,
    /// The word's copy on the host, and the copying.
    under_way: Option<(Box<dyn Allocation>, Box<dyn Pending>)>,
}

impl DeviceAtomic {
    /// # Safety
    /// `word` is aligned device memory, and `old` is as much host memory. Both are valid until this is ready.
    pub unsafe fn new(device: Arc<dyn Device>, word: Span, atomic: Atomic, old: Span) -> Self {
        Self { device, word, atomic: Some(atomic), old, under_way: None }
    }

    fn advance(&mut self) -> Poll<Result<()>> {
        // SAFETY: the staging memory is page-aligned, and it and the word outlive both copies.
        let copy = |from, to| unsafe { self.device.copy(&[Piece { from, to }]) };
        let (staging, copying) = match &mut self.under_way {
            Some(under_way) => under_way,
            none => {
                let staging = self.device.staging(self.word)?;
                let copying = copy(self.word, staging.span().take(self.word.len))?;
                none.insert((staging, copying))
            }
        };
        ready!(copying.poll())?;
        let Some(atomic) = self.atomic.take() else { return Poll::Ready(Ok(())) };
        let on_host = staging.span().take(self.word.len);
        // SAFETY: as above, and the caller of `new` vouched for `old`.
        unsafe { Span::from(&atomic.apply(on_host.address).to_le_bytes()[..]).copy_to(self.old) };
        *copying = copy(on_host, self.word)?;
        Poll::Pending
    }
}

impl Pending for DeviceAtomic {
    fn poll(&mut self) -> Poll<Result<()>> {
        let place = self.word.address as usize / 8;
        if self.under_way.is_none() && !lock(&CHANGING).insert(place) {
            return Poll::Pending;
        }
        let outcome = ready!(self.advance());
        lock(&CHANGING).remove(&place);
        Poll::Ready(outcome)
    }
}
