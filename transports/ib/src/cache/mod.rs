//! Registrations of the application's buffers, kept for as long as the kernel vouches for them.
//!
//! An entry covers the pages of one buffer and is never merged with another, so it pins nothing
//! that was not in use when it was made. It gives no remote access. The kernel reports changes to host
//! memory, and GPU memory is known by its allocation's id. Memory for which neither works is
//! registered for each transfer, unless the application holds it.

mod holds;
mod mappings;
mod watcher;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};

use ucs::os::page_size;
use ucs::settings::Size;
use ucs::{ErrorKind, MemoryKind, Result, Settings, Span, error, lock, log};
use uct::Buffer;

pub use self::holds::HoldId;
use self::holds::Holds;
use self::watcher::Watcher;
use crate::counters::Counters;
use crate::verbs::{Access, Device, Region};

/// Regions are an adapter's resource too, however small they are.
const MAX_ENTRIES: usize = 4096;

/// Pages that are registered on the rails that have needed them.
pub struct Registered {
    buffer: Buffer,
    access: Access,
    /// By rail.
    regions: Box<[OnceLock<Region>]>,
    /// Whether the cache knew these pages, so that it may hand out this registration again.
    pub is_cached: bool,
}

impl Registered {
    /// An adapter that has failed has none, and does not hold the others back.
    pub fn region(&self, rail: u8) -> Option<&Region> {
        self.regions[usize::from(rail)].get()
    }

    pub fn takes_windows(&self) -> bool {
        self.access.contains(Access::WINDOWS)
    }
}

struct Entry {
    end: usize,
    used: u64,
    /// For GPU memory, its allocation's id and the buffer that it was made for.
    owner: Option<(u64, Span)>,
    registered: Arc<Registered>,
}

#[derive(Default)]
struct Table {
    /// By first address. None lies within another, so the ends rise too.
    entries: BTreeMap<usize, Entry>,
    bytes: usize,
    holds: Holds,
    clock: u64,
    changes_seen: usize,
}

pub struct Cache {
    devices: Vec<Arc<Device>>,
    /// The GPUs, if the adapters are given their memory.
    pub gpu: Option<Arc<dyn uct::Device>>,
    watcher: Result<Arc<Watcher>>,
    table: Mutex<Table>,
    cap: usize,
    is_relaxed: bool,
    counters: Arc<Counters>,
}

fn pages_of(span: Span) -> Range<usize> {
    let (start, page) = (span.address as usize, page_size());
    start / page * page..start.saturating_add(span.len).saturating_add(page - 1) / page * page
}

fn span_of(pages: &Range<usize>) -> Span {
    Span::new(pages.start as *const u8, pages.len())
}

impl Table {
    fn remove(&mut self, start: usize) {
        self.bytes -= self.entries.remove(&start).map_or(0, |entry| entry.end - start);
    }

    /// Removes those of the entries that overlap `range` for whose start `is_meant` holds.
    fn remove_overlapping(
        &mut self,
        range: &Range<usize>,
        is_meant: impl Fn(usize, &Entry) -> bool,
    ) {
        let before = self.entries.range(..range.end).rev();
        let overlapping = before.take_while(|(_, entry)| entry.end > range.start);
        let meant = overlapping.filter(|(start, entry)| is_meant(**start, entry));
        for start in meant.map(|(&start, _)| start).collect::<Vec<_>>() {
            self.remove(start);
        }
    }

    fn drop_changed(&mut self, watcher: &Watcher) {
        while let Some(changed) = watcher.next_change(&mut self.changes_seen) {
            self.remove_overlapping(&changed, |_, _| true);
            self.holds.drop_changed(&changed);
        }
    }

    fn covering(&mut self, pages: &Range<usize>) -> Option<&mut Entry> {
        let (_, entry) = self.entries.range_mut(..=pages.start).next_back()?;
        (entry.end >= pages.end).then_some(entry)
    }

    /// Removes the entry that has lain unused for longest, if there is one.
    fn evict(&mut self) -> bool {
        let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.used);
        oldest.map(|(&start, _)| start).map(|start| self.remove(start)).is_some()
    }

    /// Unpins something for want of locked memory, if anything is pinned.
    fn give_way(&mut self) -> bool {
        self.evict() || self.holds.unpin_one()
    }
}

impl Cache {
    pub fn new(
        devices: Vec<Arc<Device>>,
        gpu: Option<Arc<dyn uct::Device>>,
        settings: &Settings,
        counters: Arc<Counters>,
    ) -> Self {
        let (cap, is_relaxed) = (settings.ib_cache.0, settings.ib_relaxed_ordering != Some(false));
        let watcher = match cap {
            0 => Err(error!(Unsupported, "UCR_IB_CACHE is 0")),
            _ => Watcher::get(),
        };
        let cache =
            Self { devices, gpu, watcher, table: Mutex::default(), cap, is_relaxed, counters };
        log!(Info, "{}", cache.describe());
        cache
    }

    pub fn describe(&self) -> String {
        match &self.watcher {
            Ok(_) => format!("up to {} of registrations are cached", Size(self.cap)),
            Err(reason) => format!("buffers are registered for each transfer: {reason}"),
        }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.table).bytes
    }

    /// The descriptor that has an edge when [`Cache::drop_stale`] may have host pages to unpin.
    pub fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.as_ref().ok().map(|watcher| watcher.changed.as_fd())
    }

    /// Unpins what has been freed. Nothing announces that of GPU memory.
    pub fn drop_stale(&self) {
        let mut table = lock(&self.table);
        self.watcher.iter().for_each(|watcher| table.drop_changed(watcher));
        if let Some(gpu) = &self.gpu {
            table.remove_overlapping(&(0..usize::MAX), |_, entry| {
                entry.owner.is_some_and(|(id, span)| gpu.identify(span) != Some(id))
            });
        }
    }

    /// Makes what adapters have written to `buffer` visible to its device.
    pub fn flush(&self, buffer: Buffer) -> Result<()> {
        self.gpu_of(buffer).map_or(Ok(()), |gpu| gpu.flush_adapter_writes(buffer.span))
    }

    pub fn gpu_of(&self, buffer: Buffer) -> Option<&Arc<dyn uct::Device>> {
        self.gpu.as_ref().filter(|_| buffer.kind != MemoryKind::Host)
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
        let registered = unsafe { self.describe_pages(buffer, access) };
        self.extend(&registered, rails).map(|()| registered)
    }

    /// A registration that is on no rail yet.
    ///
    /// # Safety
    /// As for [`Cache::register`].
    unsafe fn describe_pages(&self, buffer: Buffer, access: Access) -> Registered {
        // An atomic must not pass the writes before it.
        let access = access
            .with(Access::RELAXED, self.is_relaxed && !access.contains(Access::REMOTE_ATOMIC));
        let regions = self.devices.iter().map(|_| OnceLock::new()).collect();
        Registered { buffer, access, regions, is_cached: false }
    }

    /// Adds `rails` to a registration whose pages are still there.
    pub fn extend(&self, registered: &Registered, rails: &[u8]) -> Result<()> {
        self.pin(registered, rails, || lock(&self.table).give_way())
    }

    /// As [`Cache::extend`]. While locked memory is short it calls `evict`, until that has nothing left.
    fn pin(
        &self,
        registered: &Registered,
        rails: &[u8],
        mut evict: impl FnMut() -> bool,
    ) -> Result<()> {
        let Registered { buffer, access, ref regions, .. } = *registered;
        for rail in rails.iter().map(|&rail| usize::from(rail)) {
            let device = &self.devices[rail];
            if regions[rail].get().is_some() || device.has_failed() {
                continue;
            }
            // A GPU that cannot make an adapter's writes visible is better found before there are any.
            self.flush(buffer)?;
            // Without a dma-buf, a peer-memory module may still know the address.
            let pages = span_of(&pages_of(buffer.span));
            let dma_buf = self.gpu_of(buffer).and_then(|gpu| gpu.export(pages).ok());
            let dma_buf = dma_buf.as_ref().map(AsFd::as_fd);
            let region = loop {
                // SAFETY: whoever described the pages has vouched for that access.
                match unsafe { device.register(buffer.span, dma_buf, access) } {
                    Err(error) if error.kind() == ErrorKind::OutOfResources && evict() => {}
                    result => break result?,
                }
            };
            _ = regions[rail].set(region);
        }
        match rails.iter().any(|&rail| registered.region(rail).is_some()) {
            true => Ok(()),
            false => Err(error!(Io, "every RDMA adapter has failed, or is down")),
        }
    }

    /// Has transfers within `span` of host memory share one registration, of whatever sort its pages are.
    ///
    /// # Safety
    /// The same pages stay there until [`Cache::let_go`].
    pub unsafe fn hold(&self, span: Span) -> HoldId {
        let (pages, mut table) = (pages_of(span), lock(&self.table));
        if let Ok(watcher) = &self.watcher {
            table.drop_changed(watcher);
            // Programs do free memory that is still registered, so it is watched where it can be.
            _ = watcher.watch(&pages);
        }
        table.holds.add(pages)
    }

    pub fn let_go(&self, id: HoldId) {
        lock(&self.table).holds.remove(id);
    }

    /// The registration of a hold that covers `pages`. One that cannot be pinned whole is forgotten.
    fn held(
        &self,
        table: &mut Table,
        pages: &Range<usize>,
        (access, rails): (Access, &[u8]),
    ) -> Option<Arc<Registered>> {
        let (id, hold) = table.holds.covering(pages)?;
        self.counters.cache_hits.add(hold.registered.is_some().into());
        let whole = Buffer { span: span_of(&hold.pages), kind: MemoryKind::Host };
        // SAFETY: no remote access is given.
        let new =
            || Registered { is_cached: true, ..unsafe { self.describe_pages(whole, access) } };
        let registered = hold.registered.get_or_insert_with(|| new().into()).clone();
        self.pin(&registered, rails, || table.evict())
            .inspect_err(|cause| log!(Info, "registered memory is not kept pinned: {cause}"))
            .inspect_err(|_| table.holds.remove(id))
            .ok()
            .map(|()| registered)
    }

    /// A registration of the writable `buffer` on `rails`, for this process's own work requests and, if it is
    /// host memory, for windows.
    pub fn get(&self, buffer: Buffer, rails: &[u8]) -> Result<Arc<Registered>> {
        let (pages, gpu) = (pages_of(buffer.span), self.gpu_of(buffer));
        let windows = gpu.is_none() && self.devices.iter().all(|device| device.has_windows());
        let access = Access::LOCAL_WRITE.with(Access::WINDOWS, windows);
        // SAFETY: no remote access is given.
        let uncached = || unsafe { self.register(buffer, access, rails) }.map(Arc::new);
        let id = gpu.and_then(|gpu| gpu.identify(buffer.span));
        let watcher = self.watcher.as_ref().ok().filter(|_| gpu.is_none());
        if watcher.is_some_and(|watcher| !watcher.is_settled()) {
            return uncached();
        }
        let mut table = lock(&self.table);
        watcher.into_iter().for_each(|watcher| table.drop_changed(watcher));
        if let Some(registered) = self.held(&mut table, &pages, (access, rails)) {
            return Ok(registered);
        }
        if pages.len() > self.cap || (id.is_none() && watcher.is_none()) {
            drop(table);
            return uncached();
        }
        table.clock += 1;
        let (used, is_kin) = (table.clock, |entry: &Entry| entry.owner.map(|it| it.0) == id);
        if let Some(entry) = table.covering(&pages).filter(|entry| is_kin(entry)) {
            entry.used = used;
            self.counters.cache_hits.add(1);
            let registered = entry.registered.clone();
            return self.pin(&registered, rails, || table.give_way()).map(|()| registered);
        }
        if watcher.is_some_and(|watcher| watcher.watch(&pages).is_err()) {
            drop(table);
            return uncached();
        }
        let whole = Buffer { span: span_of(&pages), ..buffer };
        // SAFETY: no remote access is given.
        let registered = unsafe { self.describe_pages(whole, access) };
        self.pin(&registered, rails, || table.give_way())?;
        let is_cached = watcher.is_none_or(|watcher| watcher.is_private(&pages));
        let registered = Arc::new(Registered { is_cached, ..registered });
        if is_cached {
            table.remove_overlapping(&pages, |start, old| {
                !is_kin(old) || (pages.start <= start && old.end <= pages.end)
            });
            while table.bytes + pages.len() > self.cap || table.entries.len() >= MAX_ENTRIES {
                table.evict();
            }
            table.bytes += pages.len();
            let (end, owner) = (pages.end, id.map(|id| (id, buffer.span)));
            let entry = Entry { end, used, owner, registered: registered.clone() };
            table.entries.insert(pages.start, entry);
        }
        Ok(registered)
    }
}
