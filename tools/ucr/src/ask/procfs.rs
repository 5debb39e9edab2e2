//! What `/proc` says of a process. One that has gone has no answers.

use std::fs;
use std::path::PathBuf;

/// A line of the process's status, unless it has gone.
fn status(process: u32, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(":\t")?.into()))
}

pub fn owner(process: u32) -> Option<u32> {
    status(process, "Uid")?.split_whitespace().nth(1)?.parse().ok()
}

/// Its id in its own namespace.
pub fn own_id(process: u32) -> u32 {
    let innermost = || status(process, "NSpid")?.split_whitespace().next_back()?.parse().ok();
    innermost().unwrap_or(process)
}

/// Whether it is one of `wanted`, or descends from one, as a rank does from its launcher.
pub fn is_under(process: u32, wanted: &[u32]) -> bool {
    let parent = |&it: &u32| status(it, "PPid")?.parse().ok();
    std::iter::successors(Some(process), parent).any(|it| wanted.contains(&it))
}

pub fn is_stopped(process: u32) -> bool {
    status(process, "State").is_some_and(|state| state.starts_with(['T', 't']))
}

/// A variable that the process was started with.
pub fn variable(process: u32, name: &str) -> Option<String> {
    let all = fs::read(format!("/proc/{process}/environ")).ok()?;
    let all = String::from_utf8_lossy(&all);
    all.split('\0').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
}

/// Whether its first thread reads from PMI's socket. The kernel tells only those who may trace it.
pub fn awaits_launcher(process: u32) -> Option<bool> {
    let socket = variable(process, "PMI_FD").and_then(|it| it.parse::<u32>().ok());
    socket.map_or(Some(false), |socket| {
        let call = fs::read_to_string(format!("/proc/{process}/syscall")).ok()?;
        Some(call.starts_with(&format!("{} {socket:#x} ", nix::libc::SYS_read)))
    })
}

pub fn is_alive(process: u32) -> bool {
    status(process, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

pub fn program(process: u32) -> String {
    ucs::printable(status(process, "Name").unwrap_or_default())
}

pub fn has_socket(process: u32, inode: &str) -> bool {
    let link = PathBuf::from(format!("socket:[{inode}]"));
    entries(&format!("/proc/{process}/fd"))
        .any(|it| fs::read_link(it.path()).is_ok_and(|it| it == link))
}

/// Every process that has an id here.
pub fn all() -> impl Iterator<Item = u32> {
    entries("/proc").filter_map(|it| it.file_name().to_str()?.parse().ok())
}

fn entries(folder: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
