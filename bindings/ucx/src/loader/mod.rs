//! Keeps every other copy of UCX out of the process, and reports one that gets in.
//!
//! Preloading settles only UCX's usual names. Python's wheels bring copies that they rename, or open
//! by path. The dynamic loader looks among the loaded libraries before it looks for a file, so each
//! name that would lead to a copy is first given to an [`alias`] of this library:
//!
//! - `dlopen` and `dlmopen` pass through [`entry`], and [`search`] finds the copies that they would load;
//! - a program that is linked with a copy has it mapped before any code runs, and so [`restart`]s.
//!
//! `LD_AUDIT` would do this with less, but an auditor changes how every process of a job gets its
//! thread-local storage. ThreadSanitizer, jemalloc and wrappers of `malloc` then fail to start.
//!
//! A process that meets no copy only has its libraries' tables read. No lock is held across a call
//! into the loader, which calls this module under its own.

mod alias;
mod entry;
mod next;
mod object;
mod restart;
mod search;
mod survey;

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use object::Object;
use survey::Survey;

/// For each of UCX's four layers and for UCC, names that its libraries define (1.13 to 1.22) and that neither UCR
/// nor a wrapper of the public calls does. The second of `ucs` is for `libucs_signal`.
const LAYERS: [&[&str]; 5] = [
    &["ucp_wireup_init_lanes"],
    &["ucs_debug_init", "ucs_orig_sigaction"],
    &["uct_base_ep_flush"],
    &["ucm_library_init"],
    &["ucc_constructor"],
];

fn layers_in(object: &Object<'_>) -> usize {
    LAYERS.iter().filter(|names| names.iter().any(|name| object.defines(name))).count()
}

/// A library with several layers was linked with UCX's archives, and has code of its own besides.
fn is_replaceable(object: &Object<'_>) -> bool {
    layers_in(object) == 1
}

/// Whether the program, or one of its libraries, defines this name.
pub fn process_defines(name: &str) -> bool {
    let mut found = false;
    object::each_loaded(|_, object| found |= object.defines(name));
    found
}

/// Warns, once for each, of the loaded files that hold UCX.
pub fn report_copies() {
    static REPORTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    static COPIES: Survey<Vec<PathBuf>> = Survey::new(|copies, path, object| {
        if layers_in(object) > 0 {
            copies.push(file_of(path));
        }
    });
    for path in COPIES.with(Vec::clone) {
        if REPORTED.lock().is_ok_and(|mut reported| reported.insert(path.clone())) {
            ucs::log!(
                Warn,
                "{path:?} holds a second UCX, which could not be replaced; its users may bypass UCR, \
                 or crash. Link them with UCX's shared libraries, and start them with `ucr run`"
            );
        }
    }
}

/// Readies `namespace` for opening `name` on behalf of the code at `caller`. A new namespace may
/// have to be made for that, which then takes the place of the request for one.
fn before_opening(namespace: &mut libc::Lmid_t, name: &CStr, flags: c_int, caller: *const c_void) {
    if flags & libc::RTLD_DEEPBIND != 0 {
        next::redirect();
    }
    if flags & libc::RTLD_NOLOAD != 0 {
        return;
    }
    for name in search::copies(path_of(name), caller, *namespace == libc::LM_ID_BASE) {
        if let Err(error) = alias::load(&name, namespace) {
            ucs::log!(Warn, "cannot put UCR in the place of {name:?}: {error}");
        }
    }
}

fn path_of(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// The loader's name for the program itself is empty.
fn file_of(loaded: &Path) -> PathBuf {
    if loaded.as_os_str().is_empty() {
        std::env::current_exe().unwrap_or_default()
    } else {
        loaded.into()
    }
}

/// The path by which this library was loaded.
fn own_path() -> &'static Path {
    // SAFETY: the loader has a name for this library, which stays loaded.
    path_of(unsafe { CStr::from_ptr(crate::services::ucs_sys_get_lib_path()) })
}
