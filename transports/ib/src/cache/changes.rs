//! Who tells the cache that host memory has lost its pages: the kernel if it may, and else the application.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ucs::os::page_size;
use ucs::{OsContext, Result, unmappings};
use zerocopy::IntoBytes;

use super::watcher::Watcher;

const PAGE_MAP: &str = "/proc/self/pagemap";
/// Its bit for a page of a file or of shared memory.
const FILE_OR_SHARED: u64 = 1 << 61;

pub enum Changes {
    Watched(Arc<Watcher>),
    Reported,
}

impl Changes {
    pub fn open() -> Result<Self> {
        File::open(PAGE_MAP).os("open /proc/self/pagemap")?;
        let reported = |cause| unmappings::are_promised().then_some(Self::Reported).ok_or(cause);
        Watcher::get().map(Self::Watched).or_else(reported)
    }

    /// The descriptor that has an edge after each, if there is one.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let Self::Watched(watcher) = self else { return None };
        Some(watcher.changed.as_fd())
    }

    /// Has changes to `pages` told from now on.
    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        if let Self::Watched(watcher) = self { watcher.watch(pages) } else { Ok(()) }
    }

    /// Whether [`Changes::next`] will tell of every change so far.
    pub fn are_known(&self) -> bool {
        match self {
            Self::Watched(watcher) => watcher.is_settled(),
            Self::Reported => unmappings::are_reported(),
        }
    }

    /// Whether the application has ceased to report.
    pub fn have_stopped(&self) -> bool {
        matches!(self, Self::Reported) && !self.are_known()
    }

    /// The change after the `seen` ones. It covers every address if some have been forgotten.
    pub fn next(&self, seen: &mut usize) -> Option<Range<usize>> {
        match self {
            Self::Watched(watcher) => watcher.next_change(seen),
            Self::Reported => unmappings::next(seen),
        }
    }
}

/// Whether pinned `pages` are all this process's own. Others can be replaced with no word, as when their file is truncated.
pub fn are_private(pages: &Range<usize>) -> bool {
    let mut entries = vec![0u64; pages.len() / page_size()];
    let offset = (pages.start / page_size() * size_of::<u64>()) as u64;
    File::open(PAGE_MAP).and_then(|map| map.read_exact_at(entries.as_mut_bytes(), offset)).is_ok()
        && entries.iter().all(|entry| entry & FILE_OR_SHARED == 0)
}
