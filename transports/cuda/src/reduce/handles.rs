//! The IPC handles that this process gives out for reductions.
//!
//! A peer's mapping keeps an allocation's memory for a while after the application has freed it. So the
//! allocations that peers may have mapped are together no larger than what their GPU has free, and the
//! application can at once allocate again what it frees.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucs::lock;

use crate::copy::copier::Copier;
use crate::driver::context::free_memory;
use crate::driver::pointer::{Allocator, Place};
use crate::ipc::export::share;
use crate::ipc::wire::Share;

/// How long a decision, or a reading of the free memory, stands.
const VALID_FOR: Duration = Duration::from_millis(250);
/// How long after its last use a peer may have an allocation mapped.
const MAPPED_FOR: Duration = Duration::from_secs(3);

/// By device.
static BUDGETS: LazyLock<Mutex<FxHashMap<i32, Budget>>> = LazyLock::new(Mutex::default);

pub type IpcHandle = [u8; 64];

struct Decision {
    place: Place,
    handle: Option<IpcHandle>,
    made: Instant,
}

#[derive(Default)]
struct Budget {
    /// By allocation.
    decisions: FxHashMap<u64, Decision>,
    /// The GPU's free bytes, and when they were read.
    free: Option<(u64, Instant)>,
}

impl Budget {
    /// Reads the free memory, and forgets the allocations that no longer count. `None` while the driver
    /// is held up.
    fn measure(&mut self, copier: &Copier) -> Option<()> {
        let ask = || copier.context.bind().and_then(|bound| free_memory(&bound));
        let (free, now) = (copier.deferred.unless_held(ask)?.ok()?, Instant::now());
        self.decisions.retain(|_, it| now < it.made + MAPPED_FOR && it.place.is_allocated());
        self.free = Some((free, now));
        Some(())
    }

    /// How many more bytes may be mapped.
    fn room(&self) -> u64 {
        let given = self.decisions.values().filter(|it| it.handle.is_some());
        self.free.map_or(0, |it| it.0).saturating_sub(given.map(|it| it.place.size).sum())
    }
}

/// The handle of `place`, which `copier` copies, if peers may map it now.
pub fn of(place: &Place, copier: &Copier) -> Option<IpcHandle> {
    (place.allocator == Allocator::Plain).then_some(())?;
    let (mut budgets, now) = (lock(&BUDGETS), Instant::now());
    let budget = budgets.entry(place.ordinal).or_default();
    let earlier = match budget.decisions.get(&place.id) {
        Some(decision) if now < decision.made + VALID_FOR => return decision.handle,
        decision => decision.map(|it| it.handle),
    };
    // A new allocation has changed the free memory.
    if earlier.is_none() || budget.free.is_none_or(|(_, read)| now >= read + VALID_FOR) {
        budget.measure(copier)?;
    }
    budget.decisions.remove(&place.id);
    let export = || match share(&copier.context, place, false)? {
        Share::Classic(handle) => Some(handle.into_array()),
        _ => None,
    };
    let handle = (place.size <= budget.room()).then(|| earlier.flatten().or_else(export)).flatten();
    budget.decisions.insert(place.id, Decision { place: *place, handle, made: now });
    handle
}

/// Whether a new allocation of `len` bytes in the context of `copier` would get a handle.
pub fn has_room_for_new(len: usize, copier: &Copier) -> bool {
    let mut budgets = lock(&BUDGETS);
    let budget = budgets.entry(copier.context.ordinal).or_default();
    budget.measure(copier).is_some() && len as u64 <= budget.room() / 2
}
