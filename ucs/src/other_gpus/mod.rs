//! Recognising the memory of AMD's and Intel's GPUs, which UCR cannot move, in order to refuse it.
//!
//! UCR loads and starts neither maker's runtime: it asks one that the application has loaded. That can
//! happen at any time, so on a host with such a GPU each check also looks for new libraries. On other
//! hosts short buffers are not checked at all, unless a runtime has been seen.

mod level_zero;
mod rocm;

use std::fs;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Once, OnceLock};

use crate::os::{Library, libraries_loaded};
use crate::{Result, Span, error};

/// Beside a transfer of this size a check costs nothing.
const ALWAYS_CHECKED: usize = 32 << 10;

trait Runtime: Send + Sync {
    /// Whether `address` is its GPU's own memory. On `false` it may have been brought to the host.
    fn is_device_memory(&self, address: *const u8) -> bool;
}

struct Candidate {
    /// How the name of its file starts.
    library: &'static str,
    maker: &'static str,
    open: fn(&Library) -> Option<Box<dyn Runtime>>,
    runtime: OnceLock<Box<dyn Runtime>>,
}

const fn candidate(
    library: &'static str,
    maker: &'static str,
    open: fn(&Library) -> Option<Box<dyn Runtime>>,
) -> Candidate {
    Candidate { library, maker, open, runtime: OnceLock::new() }
}

static CANDIDATES: [Candidate; 3] = [
    candidate("libhsa-runtime64", "AMD", rocm::open),
    candidate("libze_loader", "Intel", level_zero::open),
    // SYCL may have a loader linked into it, which leaves only the driver to be seen.
    candidate("libze_intel_gpu", "Intel", level_zero::open),
];

/// The length from which buffers are checked. It is zero once there may be such a GPU.
static CHECKED_FROM: AtomicUsize = AtomicUsize::new(ALWAYS_CHECKED);

/// Whether the kernel drives a GPU of either maker, or one that WSL passes through.
fn host_has_one() -> bool {
    let is_theirs = |node: fs::DirEntry| {
        let vendor = fs::read_to_string(node.path().join("device/vendor"));
        vendor.is_ok_and(|vendor| matches!(vendor.trim(), "0x1002" | "0x8086"))
    };
    fs::read_dir("/sys/class/drm").into_iter().flatten().flatten().any(is_theirs)
        || fs::exists("/dev/dxg").unwrap_or(false)
}

fn notice_runtimes() {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    let loaded = libraries_loaded();
    if SEEN.load(Acquire) == loaded {
        return;
    }
    for Candidate { library, open, runtime, .. } in &CANDIDATES {
        if runtime.get().is_none()
            && let Some(opened) = Library::find(library).as_ref().and_then(open)
        {
            runtime.get_or_init(|| opened);
            CHECKED_FROM.store(0, Relaxed);
        }
    }
    SEEN.store(loaded, Release);
}

/// Looks at the host and at the loaded libraries, and returns whether buffers must be [checked](check).
pub fn survey() -> bool {
    static HOST: Once = Once::new();
    HOST.call_once(|| _ = host_has_one().then(|| CHECKED_FROM.store(0, Relaxed)));
    notice_runtimes();
    is_checked(0)
}

/// Whether the process has loaded the runtime of such a GPU.
pub fn has_runtime() -> bool {
    notice_runtimes();
    CANDIDATES.iter().any(|it| it.runtime.get().is_some())
}

/// Whether [`check`] would look at a buffer of `len` bytes.
#[inline(always)]
pub fn is_checked(len: usize) -> bool {
    len >= CHECKED_FROM.load(Relaxed)
}

/// Fails if `span`, which is not empty, starts in such a GPU's memory.
#[inline]
pub fn check(span: Span) -> Result<()> {
    if is_checked(span.len) { ask_runtimes(span.address) } else { Ok(()) }
}

fn ask_runtimes(address: *const u8) -> Result<()> {
    notice_runtimes();
    let owns = |it: &&Candidate| it.runtime.get().is_some_and(|it| it.is_device_memory(address));
    CANDIDATES.iter().find(owns).map_or(Ok(()), |Candidate { maker, .. }| {
        Err(error!(
            Unsupported,
            "{address:p} is in the memory of an {maker} GPU, and UCR supports only NVIDIA's; copy the \
             data to host memory, or run this program without UCR"
        ))
    })
}
