//! Registrations of the application's buffers, kept for as long as their end is certain to be seen.
//!
//! An entry for host memory covers the pages of one buffer and is never merged with another, so it pins nothing that was
//! not in use when it was made. It gives no remote access. An entry for GPU memory covers a whole allocation, and can be read
//! with its key, as such memory takes no windows. Memory whose end would not be seen is registered for each transfer,
//! unless the application holds it.

mod allocations;
mod changes;
mod entries;
mod holds;
mod mappings;
mod registrar;
mod watcher;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use ucs::settings::Size;
use ucs::unmappings::ANYWHERE;
use ucs::{MemoryKind, Result, Settings, error, lock, log};
use uct::Buffer;

use self::allocations::Allocations;
use self::changes::{Changes, are_private};
use self::entries::Entries;
pub use self::holds::HoldId;
use self::holds::Holds;
pub use self::registrar::{Registered, Registrar};
use self::registrar::{bytes_of, no_adapter, pages_of, span_of};
use crate::counters::Counters;
use crate::verbs::Access;

#[derive(Default)]
struct Table {
    host: Entries,
    gpu: Entries,
    holds: Holds,
    changes_seen: usize,
}

pub struct Cache {
    pub registrar: Registrar,
    changes: Result<Changes>,
    table: Mutex<Table>,
    cap: usize,
    counters: Arc<Counters>,
}

impl Table {
    fn drop_changed(&mut self, changes: &Changes) {
        while let Some(changed) = changes.next(&mut self.changes_seen) {
            self.host.remove_overlapping(&changed, |_, _| true);
            self.holds.drop_changed(&changed);
        }
    }

    fn entries(&mut self, kind: MemoryKind) -> &mut Entries {
        if kind == MemoryKind::Host { &mut self.host } else { &mut self.gpu }
    }

    /// Unpins something for want of room for this `kind` of memory, if anything is pinned.
    fn evict_one(&mut self, kind: MemoryKind) -> bool {
        self.entries(kind).evict() || (kind == MemoryKind::Host && self.holds.unpin_one())
    }
}

impl Cache {
    pub fn new(registrar: Registrar, settings: &Settings, counters: Arc<Counters>) -> Self {
        let cap = settings.ib_cache.0;
        let changes = match cap {
            0 => Err(error!(Unsupported, "UCR_IB_CACHE is 0")),
            _ => Changes::open(),
        };
        let cache = Self { registrar, changes, table: Mutex::default(), cap, counters };
        log!(Info, "{}", cache.describe());
        cache
    }

    pub fn describe(&self) -> String {
        let cached = format!("up to {} of registrations are cached", Size(self.cap));
        match &self.changes {
            Ok(Changes::Watched(_)) => cached,
            Ok(Changes::Reported) => format!("{cached}, by the application's reports of unmapping"),
            Err(reason) => format!("buffers are copied, or registered for each transfer: {reason}"),
        }
    }

    /// The host memory that its entries pin.
    pub fn bytes(&self) -> usize {
        lock(&self.table).host.bytes()
    }

    /// The descriptor that has an edge when [`Cache::drop_unmapped`] may have work.
    pub fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.changes.as_ref().ok()?.descriptor()
    }

    /// Whether memory can be freed of which no descriptor tells.
    pub fn needs_sweeps(&self) -> bool {
        self.registrar.gpu().is_some() || matches!(self.changes, Ok(Changes::Reported))
    }

    /// Unpins the host memory that has been unmapped.
    pub fn drop_unmapped(&self) {
        self.changes.iter().for_each(|changes| lock(&self.table).drop_changed(changes));
    }

    /// Unpins all that has been freed. It asks the GPU's driver about each entry.
    pub fn sweep(&self) {
        self.drop_unmapped();
        if let Some(gpu) = self.registrar.gpu() {
            lock(&self.table)
                .gpu
                .remove_overlapping(&ANYWHERE, |range, of| !of.are_intact(range, gpu));
        }
    }

    /// Whether the registration of host memory is sure to end with its transfer.
    pub fn would_forget(&self, buffer: Buffer) -> bool {
        let pages = || pages_of(buffer.span);
        buffer.kind == MemoryKind::Host
            && (buffer.span.len > self.cap
                || self.changes.as_ref().ok().is_none_or(Changes::have_stopped))
            && lock(&self.table).holds.covering(&pages()).is_none()
    }

    /// Registers `buffer` on `rails`, outside the cache, which gives way if locked memory is short.
    ///
    /// # Safety
    /// While the result lives, peers may do to `buffer` what `access` allows.
    pub unsafe fn register(
        &self,
        buffer: Buffer,
        access: Access,
        rails: &[u8],
    ) -> Result<Registered> {
        // SAFETY: passed on to the caller.
        let registered = unsafe { self.registrar.begin(buffer, access, false) };
        self.extend(&registered, buffer.kind, rails).map(|()| registered)
    }

    /// Adds `rails` to a registration of this `kind` of memory, whose pages are still there.
    pub fn extend(&self, registered: &Registered, kind: MemoryKind, rails: &[u8]) -> Result<()> {
        self.registrar.extend(registered, rails, || lock(&self.table).evict_one(kind))
    }

    /// Has transfers within `buffer` share one registration, of whatever sort its pages are.
    ///
    /// # Safety
    /// The same pages stay there until [`Cache::release_hold`].
    pub unsafe fn hold(&self, buffer: Buffer) -> Option<HoldId> {
        // Programs do free memory that is still registered, so that is looked out for where it can be.
        if let Some(gpu) = self.registrar.gpu_of(buffer) {
            let allocations = Allocations::of(buffer.span, gpu)?;
            return Some(lock(&self.table).holds.add(
                bytes_of(buffer.span),
                buffer.kind,
                allocations,
            ));
        }
        let (pages, mut table) = (pages_of(buffer.span), lock(&self.table));
        if let Ok(changes) = &self.changes {
            table.drop_changed(changes);
            _ = changes.watch(&pages);
        }
        Some(table.holds.add(pages, buffer.kind, Allocations::default()))
    }

    pub fn release_hold(&self, id: HoldId) {
        lock(&self.table).holds.remove(id);
    }

    /// A registration of `range` that may be handed out again, and is on no rail yet.
    fn begin(&self, range: &Range<usize>, kind: MemoryKind) -> Registered {
        let is_host = kind == MemoryKind::Host;
        let access = self.local_access(kind).with(Access::REMOTE_READ, !is_host);
        // SAFETY: peers can only read GPU memory, which no reference covers.
        unsafe { self.registrar.begin(Buffer { span: span_of(range), kind }, access, true) }
    }

    fn local_access(&self, kind: MemoryKind) -> Access {
        Access::LOCAL_WRITE
            .with(Access::WINDOWS, kind == MemoryKind::Host && self.registrar.has_windows())
    }

    /// The registration that a hold or an entry has for `range`. A hold that cannot be pinned whole is forgotten.
    fn find(
        &self,
        table: &mut Table,
        (range, kind): (&Range<usize>, MemoryKind),
        rails: &[u8],
    ) -> Result<Option<Arc<Registered>>> {
        let is_intact =
            |of: &Allocations| self.registrar.gpu().is_none_or(|gpu| of.are_intact(range, gpu));
        if let Some((id, hold)) = table.holds.covering(range) {
            if is_intact(&hold.allocations) {
                self.counters.cache_hits.add(hold.registered.is_some().into());
                let registered = hold
                    .registered
                    .get_or_insert_with(|| self.begin(&hold.pages, kind).into())
                    .clone();
                match self.registrar.extend(&registered, rails, || table.entries(kind).evict()) {
                    Ok(()) => return Ok(Some(registered)),
                    Err(cause) => log!(Info, "registered memory is not kept pinned: {cause}"),
                }
            }
            table.holds.remove(id);
        }
        let Some((registered, _)) =
            table.entries(kind).covering(range).filter(|it| is_intact(it.1))
        else {
            return Ok(None);
        };
        self.counters.cache_hits.add(1);
        let registered = registered.clone();
        self.registrar
            .extend(&registered, rails, || table.evict_one(kind))
            .map(|()| Some(registered))
    }

    /// A registration of the writable `buffer` on `rails`, for this process's own work requests and, if it is host
    /// memory, for windows.
    pub fn get(&self, buffer: Buffer, rails: &[u8]) -> Result<Arc<Registered>> {
        // Otherwise this would count against the hold that covers it.
        if rails.is_empty() {
            return Err(no_adapter());
        }
        let cached = match self.registrar.gpu_of(buffer) {
            Some(gpu) => self.get_on_gpu(buffer, rails, gpu),
            None => self.get_on_host(buffer, rails),
        };
        // SAFETY: no remote access is given.
        let uncached = || unsafe { self.register(buffer, self.local_access(buffer.kind), rails) };
        cached?.map_or_else(|| uncached().map(Arc::new), Ok)
    }

    fn get_on_host(
        &self,
        Buffer { span, kind }: Buffer,
        rails: &[u8],
    ) -> Result<Option<Arc<Registered>>> {
        let (pages, changes) = (pages_of(span), self.changes.as_ref().ok());
        let are_known = changes.is_some_and(Changes::are_known);
        // The kernel's word is about to come, and may be about a hold.
        if !are_known && matches!(changes, Some(Changes::Watched(_))) {
            return Ok(None);
        }
        let table = &mut *lock(&self.table);
        changes.into_iter().for_each(|changes| table.drop_changed(changes));
        if !are_known {
            table.host = Entries::default();
        }
        let found = self.find(table, (&pages, kind), rails)?;
        if found.is_some()
            || !are_known
            || pages.len() > self.cap
            || changes.is_none_or(|it| it.watch(&pages).is_err())
        {
            return Ok(found);
        }
        let mut registered = self.begin(&pages, kind);
        self.registrar.extend(&registered, rails, || table.evict_one(kind))?;
        registered.is_cached = are_private(&pages);
        let registered = Arc::new(registered);
        if registered.is_cached {
            table.host.add(pages, (registered.clone(), Allocations::default()), self.cap);
        }
        Ok(Some(registered))
    }

    fn get_on_gpu(
        &self,
        Buffer { span, kind }: Buffer,
        rails: &[u8],
        gpu: &dyn uct::Device,
    ) -> Result<Option<Arc<Registered>>> {
        let (bytes, table) = (bytes_of(span), &mut *lock(&self.table));
        let found = self.find(table, (&bytes, kind), rails)?;
        let is_wanted = found.is_none() && self.cap > 0;
        let Some(allocations) = is_wanted.then(|| Allocations::of(span, gpu)).flatten() else {
            return Ok(found);
        };
        let mut range = allocations.extent();
        table.gpu.remove_overlapping(&range, |range, of| !of.are_intact(range, gpu));
        let mut registered = self.begin(&range, kind);
        // A GPU may show adapters less of its memory at once than one allocation has.
        if let Err(cause) = self.registrar.extend(&registered, rails, || false) {
            log!(Debug, "a GPU buffer is registered without the rest of its allocation: {cause}");
            (registered, range) = (self.begin(&bytes, kind), bytes);
            self.registrar.extend(&registered, rails, || table.evict_one(kind))?;
        }
        let registered = Arc::new(registered);
        table.gpu.add(range, (registered.clone(), allocations), usize::MAX);
        Ok(Some(registered))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One with no adapter that holds `buffer`, and whose application has ceased to report.
    fn holding(buffer: Buffer) -> Cache {
        let registrar = Registrar::new(Vec::new(), None, false);
        let (changes, table, counters) = (Ok(Changes::Reported), Mutex::default(), Arc::default());
        let cache = Cache { registrar, changes, table, cap: usize::MAX, counters };
        assert!(cache.would_forget(buffer));
        // SAFETY: nothing is registered.
        unsafe { cache.hold(buffer) }.unwrap();
        cache
    }

    #[test]
    fn a_hold_outlasts_a_time_with_every_port_down() {
        let buffer = Buffer { span: span_of(&(8192..16384)), kind: MemoryKind::Host };
        let cache = holding(buffer);
        assert!(cache.get(buffer, &[]).is_err());
        assert!(!cache.would_forget(buffer));
    }
}
