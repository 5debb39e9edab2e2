//! The memory that a worker grants to its peers for messages that it may have to keep.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use ucs::{lock, os};

/// What a budget that nobody has set starts with.
const FIRST_LIMIT: usize = 64 << 20;
/// How much is granted between looks at the machine's memory, which other processes are taking too.
const UNCHECKED: usize = 8 << 20;

/// A worker's links share it, under the worker's lock. Messages that outlive their connection count against it.
pub struct Budget {
    /// The limit that the settings give, which is never passed.
    firm: Option<usize>,
    amounts: Mutex<Amounts>,
    /// Whether the application has been receiving from a backlog that is not finished.
    is_draining: AtomicBool,
    has_warned: AtomicBool,
}

struct Amounts {
    limit: usize,
    granted: usize,
    /// Up to this much granted, the machine is taken to have the memory.
    affordable: usize,
    /// Whether anything has come back since that was last asked.
    is_replenished: bool,
}

impl Budget {
    pub fn new(firm: Option<usize>) -> Self {
        let firm = firm.map(|limit| limit.min(isize::MAX as usize / 2));
        let (limit, affordable) = firm.map_or((FIRST_LIMIT, UNCHECKED), |limit| (limit, limit));
        let amounts = Amounts { limit, granted: 0, affordable, is_replenished: false }.into();
        Self { firm, amounts, is_draining: false.into(), has_warned: false.into() }
    }

    fn amounts(&self) -> MutexGuard<'_, Amounts> {
        lock(&self.amounts)
    }

    pub fn is_firm(&self) -> bool {
        self.firm.is_some()
    }

    pub fn granted(&self) -> usize {
        self.amounts().granted
    }

    /// Whether more than so many quarters of it are left.
    pub fn has_quarters_left(&self, quarters: usize) -> bool {
        let Amounts { limit, granted, .. } = *self.amounts();
        limit.saturating_sub(granted) > limit / 4 * quarters
    }

    /// Grants as much of `wanted` as it has left, or nothing if that cannot be afforded.
    ///
    /// Unless it is firm, it takes at most half of the memory that would be available without it. And as running
    /// out would end the process, the system must be ready to map all that is granted, twice over.
    pub(super) fn grant(&self, wanted: usize) -> usize {
        let mut amounts = self.amounts();
        let more = wanted.min(amounts.limit.saturating_sub(amounts.granted));
        let total = amounts.granted + more;
        if more > 0 && total > amounts.affordable {
            let share =
                os::available_memory().map_or(FIRST_LIMIT, |it| it / 2 + amounts.granted / 2);
            amounts.affordable = share.clamp(UNCHECKED, total + UNCHECKED);
        }
        if more == 0 || total > amounts.affordable || os::Mapping::private(2 * total).is_err() {
            return 0;
        }
        amounts.granted = total;
        more
    }

    /// Counts messages that are kept beyond their connection's end.
    pub(super) fn charge(&self, bytes: usize) {
        self.amounts().granted += bytes;
    }

    /// Takes `bytes` back. A budget that has grown shrinks with them.
    pub fn take_back(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let mut amounts = self.amounts();
        amounts.granted = amounts.granted.saturating_sub(bytes);
        amounts.is_replenished = true;
        if !self.is_firm() {
            amounts.limit = amounts.granted.min(amounts.limit).max(FIRST_LIMIT);
            amounts.affordable = amounts.affordable.min(amounts.granted + UNCHECKED);
        }
    }

    pub fn take_replenished(&self) -> bool {
        std::mem::take(&mut self.amounts().is_replenished)
    }

    /// Makes its limit twice what it has granted, unless it is firm.
    pub fn grow(&self) {
        let mut amounts = self.amounts();
        amounts.limit = self.firm.unwrap_or(amounts.limit.max(2 * amounts.granted));
    }

    #[inline]
    pub(super) fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Relaxed);
    }

    pub fn take_draining(&self) -> bool {
        self.is_draining.swap(false, Relaxed)
    }

    /// Whether the worker has yet to warn that its sends are held back. It is taken to do so now.
    pub(super) fn take_warning(&self) -> bool {
        !self.has_warned.swap(true, Relaxed)
    }
}
