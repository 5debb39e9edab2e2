//! Starts a program again, with aliases preloaded, if it is linked with a copy of UCX.
//!
//! That happens at most once, and only before the program or the copy has run any code. The aliases
//! are then taken out of `LD_PRELOAD` again, so children do not see them.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs, io, ptr};

use nix::sys::memfd::MFdFlags;

use super::{alias, is_replaceable, object, own_path, path_of};

const PRELOAD: &[u8] = b"LD_PRELOAD=";

static TOO_LATE: AtomicBool = AtomicBool::new(false);

/// Call it before each library's constructors. It returns unless the process starts again.
pub fn if_linked_with_copy() {
    if TOO_LATE.swap(true, Relaxed) {
        return;
    }
    let mut names = BTreeSet::new();
    object::each_loaded(|path, object| {
        // It was asked for by one of the two names. The program itself has neither.
        if let Some(name) = path.file_name().filter(|_| is_replaceable(object)) {
            names.extend([name.into(), path.into()]);
        }
    });
    if !names.is_empty() {
        restart(&names).unwrap_or_else(|error| ucs::log!(Warn, "cannot replace UCX: {error}"));
    }
}

fn restart(names: &BTreeSet<PathBuf>) -> io::Result<()> {
    // As the process was started, and before the C library may be ready to say.
    let mut variables = strings("/proc/self/environ")?;
    let Some(variable) = variables.iter_mut().rfind(|it| it.as_bytes().starts_with(PRELOAD)) else {
        return Ok(());
    };
    let list = &variable.as_bytes()[PRELOAD.len()..];
    // If this library is not preloaded, the program may have run for hours before it opened it.
    let preloaded =
        list.split(|it| b": ".contains(it)).any(|it| it == own_path().as_os_str().as_bytes());
    // SAFETY: it only reads a number.
    let ignored = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    if !preloaded || ignored || list.starts_with(alias::folder()?.as_bytes()) {
        return Ok(());
    }
    let mut changed = PRELOAD.to_vec();
    for name in names {
        changed.extend(alias::create(name, MFdFlags::empty())?.bytes().chain([b':']));
    }
    changed.extend(list);
    *variable = CString::new(changed)?;
    let program = CString::new(program()?.as_os_str().as_bytes())?;
    let Err(error) = nix::unistd::execve(&program, &strings("/proc/self/cmdline")?, &variables);
    Err(error.into())
}

/// The path by which the program was started, from which the process takes its name, unless that is a
/// script's or leads elsewhere.
fn program() -> io::Result<PathBuf> {
    let file = env::current_exe()?;
    // SAFETY: the kernel gives every process that string.
    let started = path_of(unsafe {
        CStr::from_ptr(ptr::with_exposed_provenance(libc::getauxval(libc::AT_EXECFN) as usize))
    });
    Ok(if started.canonicalize().is_ok_and(|it| it == file) { started.into() } else { file })
}

fn strings(path: &str) -> io::Result<Vec<CString>> {
    let bytes = fs::read(path)?;
    let each = bytes.split_inclusive(|&byte| byte == 0);
    each.map(|it| CString::from_vec_with_nul(it.into()).map_err(io::Error::other)).collect()
}

/// This library's constructor. It hides what a restart has left.
pub extern "C" fn finish() {
    TOO_LATE.store(true, Relaxed);
    let list = env::var_os("LD_PRELOAD").filter(|it| it.as_bytes().starts_with(b"/proc/"));
    let Some((list, Ok(folder))) = list.map(|list| (list, alias::folder())) else { return };
    let mut rest = list.as_bytes();
    while let Some(entry) = rest.strip_prefix(folder.as_bytes()) {
        let mut parts = entry.splitn(2, |&byte| byte == b':');
        if let Some(number) = parts.next().and_then(|it| str::from_utf8(it).ok()?.parse().ok()) {
            // SAFETY: it changes only a flag of the descriptor.
            unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        rest = parts.next().unwrap_or_default();
    }
    if rest.len() < list.len() {
        // SAFETY: a process that has just restarted has not reached `main`, and one entry is replaced.
        unsafe { env::set_var("LD_PRELOAD", OsStr::from_bytes(rest)) };
    }
}
