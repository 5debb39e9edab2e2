//! Finding out whether a context has work on any stream, without disturbing it. That takes waiting for it.
//!
//! `cuCtxSynchronize` would spoil a graph capture that another thread has open. Unloading a module waits
//! just as well, spoils nothing and holds up no other thread. But loading one is a
//! [blocking call](crate::deferred), so empty modules are loaded ahead, for when there are graphs.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::lock;

use super::binding::Bound;
use super::call::{Handle, call, get, status};
use super::stream::is_default_busy;

const EMPTY: &str = ".version 6.0\n.target sm_50\n.address_size 64\n\0";
const STOCK: usize = 64;

/// The empty modules of one context.
#[derive(Default)]
pub struct Modules(Mutex<Vec<Handle<sys::CUmod_st>>>);

impl Modules {
    /// Whether the bound context was idle less than `recently` ago. With `graphs` and no module left, only
    /// the default stream can be asked.
    pub fn is_idle(&self, bound: &Bound, graphs: bool, recently: Duration) -> bool {
        let is_over_within = |limit| {
            let (module, start) = (graphs.then(|| lock(&self.0).pop()), Instant::now());
            // SAFETY: the module's context is current. One that has failed runs nothing more.
            unsafe {
                match module {
                    None => status!(cuCtxSynchronize()),
                    Some(Some(module)) => status!(cuModuleUnload(module.0)),
                    Some(None) => return !is_default_busy(bound),
                }
            };
            start.elapsed() < limit
        };
        // Work may be launched during a wait, so only a short one counts. The first is slow anyway.
        is_over_within(10 * recently) && is_over_within(recently)
    }

    /// Loads more if few are left, for a short while. Each load may meet a new kernel unless the application
    /// [attends](crate::deferred), so then it only keeps a few ahead of what `graphs` use.
    pub fn restock(&self, _bound: &Bound, graphs: bool, is_attended: impl Fn() -> bool) {
        let (mut modules, start) = (lock(&self.0), Instant::now());
        let wanted = if modules.len() < STOCK / 2 { STOCK } else { 0 };
        let needed = if graphs { modules.len() + 4 } else { 4 };
        while modules.len() < wanted
            && (modules.len() < needed || is_attended())
            && start.elapsed() < Duration::from_millis(10)
            // SAFETY: a context is current, and the text ends in NUL.
            && let Ok(module) = unsafe { get!(cuModuleLoadData(EMPTY.as_ptr().cast())) }
        {
            modules.push(Handle(module));
        }
    }
}

/// Whether the application may have made a graph, as each capture does.
pub fn has_graphs() -> bool {
    is_next_graph_ours() != Some(true)
}

/// The driver numbers graphs from 1, and shows the number only in a graph's drawing.
fn is_next_graph_ours() -> Option<bool> {
    static OURS: Mutex<u64> = Mutex::new(0);
    let (mut ours, (reader, writer)) = (lock(&OURS), std::io::pipe().ok()?);
    let path = format!("/proc/self/fd/{}\0", writer.as_raw_fd());
    // SAFETY: the graph is this function's own, and the path ends in NUL.
    unsafe {
        let graph = get!(cuGraphCreate(0)).ok()?;
        *ours += 1;
        let drawn = call!(cuGraphDebugDotPrint(graph, path.as_ptr().cast(), 0));
        status!(cuGraphDestroy(graph));
        drawn.ok()?;
    }
    let mut drawing = [0; 256];
    drop(writer);
    let len = (&reader).read(&mut drawing).ok()?;
    Some(String::from_utf8_lossy(&drawing[..len]).contains(&format!("\"graph_{ours}\"")))
}
