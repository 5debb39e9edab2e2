//! UCX's `ucx.conf` files: where they are, and the `NAME=VALUE` lines of theirs that apply here.

use std::collections::HashSet;
use std::env::{split_paths, var_os};
use std::ffi::CString;
use std::path::{Path, PathBuf};

use super::hardware::Hardware;

const NAME: &str = "ucx.conf";

/// The files that exist, each overriding those before it.
pub fn find() -> Vec<PathBuf> {
    let chosen = ["HOME", "UCX_CONFIG_DIR"].map(|name| var_os(name).map(PathBuf::from));
    let directories = [Some("/etc/ucx".into()), installed()].into_iter().chain(chosen).flatten();
    let files = directories.chain([".".into()]).map(|directory| directory.join(NAME));
    files.filter(|file| file.is_file()).collect()
}

/// The settings directory of the UCX that the program would have run on: the first that is on the
/// library path, or beside a library that is loaded.
fn installed() -> Option<PathBuf> {
    let search = var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let loaded = maps.lines().filter(|line| line.contains(".so"));
    let loaded = loaded.filter_map(|line| Path::new(&line[line.find('/')?..]).parent());
    let mut seen = HashSet::new();
    let libraries = split_paths(&search).chain(loaded.map(Path::to_owned));
    libraries.filter(|library| seen.insert(library.clone())).find_map(|library| {
        let settings = library.join("../etc/ucx");
        (settings.join(NAME).is_file() && library.join("libucs.so.0").exists()).then_some(settings)
    })
}

/// The names and values in `file`. As in UCX, what cannot be read does not stop the job.
pub fn read(file: &Path, hardware: &Hardware) -> Vec<(String, String)> {
    let Ok(text) = std::fs::read(file).inspect_err(|cause| {
        crate::log!(Warn, "{file:?} is passed over: {cause}");
    }) else {
        return Vec::new();
    };
    let text = String::from_utf8_lossy(&text);
    let (mut entries, mut applies) = (Vec::new(), true);
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let comment = [" ;", "\t;"].iter().filter_map(|start| line.find(start)).min();
        let line = line[..comment.unwrap_or(line.len())].trim();
        if line.starts_with('[') {
            applies = true;
        } else if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        } else if let Some((name, value)) = line.split_once(['=', ':']) {
            let (name, value) = (name.trim(), value.trim());
            match hardware.property(name) {
                Some(actual) => applies &= matches(value, actual),
                None if applies => entries.push((name.to_owned(), value.to_owned())),
                None => {}
            }
        } else {
            crate::log!(Warn, "line {number} of {file:?} is passed over: expected NAME=VALUE");
        }
    }
    entries
}

/// Whether `text` fits the shell pattern, in any letter case.
fn matches(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both strings end in a zero.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}
