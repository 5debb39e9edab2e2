//! Where the log's lines are written. A file is opened for its first line, so a process that has
//! nothing to say leaves none.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::{Pid, User, geteuid, gethostname};

use crate::lock;
use crate::settings::Value;

/// A place for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The application's `tracing` subscriber if it has one, else the standard error.
    Default,
    /// The standard error.
    Stderr,
    /// The standard output.
    Stdout,
    /// A file, whose name may hold patterns such as `%p`.
    File(String),
}

impl Value for Destination {
    const FORMS: &'static str =
        "stdout, stderr, or a file's name, with or without `file:` in front";

    /// As in UCX, a colon ends the name.
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(':');
        Some(match (parts.next()?, parts.next()) {
            ("", _) => Self::Default,
            ("stderr", _) => Self::Stderr,
            ("stdout", _) => Self::Stdout,
            ("file", Some(name)) | (name, _) => Self::File(name.to_owned()),
        })
    }
}

/// One process's use of a destination. A forked child makes its own, and so opens its own file.
struct Sink {
    destination: Destination,
    process: u32,
    file: OnceLock<Option<File>>,
}

/// The sink, after changing to the `wanted` destination if there is one. The lock is not held for a
/// write, during which another thread may fork.
fn sink(wanted: Option<&Destination>) -> Arc<Sink> {
    static SINK: Mutex<Option<Arc<Sink>>> = Mutex::new(None);
    let (process, mut current) = (std::process::id(), lock(&SINK));
    let destination = wanted.or(current.as_ref().map(|sink| &sink.destination));
    let destination = destination.unwrap_or(&Destination::Default);
    match &*current {
        Some(sink) if sink.process == process && sink.destination == *destination => sink.clone(),
        _ => {
            let sink = Sink { destination: destination.clone(), process, file: OnceLock::new() };
            current.insert(Arc::new(sink)).clone()
        }
    }
}

/// Sets the destination for the whole process.
pub fn set_destination(destination: &Destination) {
    sink(Some(destination));
}

pub(super) fn is_default() -> bool {
    sink(None).destination == Destination::Default
}

/// One write keeps the lines of several ranks apart. A closed stream is not our failure.
pub(super) fn write(line: &str) {
    let (sink, line) = (sink(None), line.as_bytes());
    let _ = match &sink.destination {
        Destination::Default | Destination::Stderr => write_unlocked(io::stderr(), line),
        Destination::Stdout => write_unlocked(io::stdout(), line),
        Destination::File(pattern) => match sink.file.get_or_init(|| open(&fill(pattern))).as_ref()
        {
            Some(mut file) => file.write_all(line),
            None => write_unlocked(io::stderr(), line),
        },
    };
}

/// Goes round Rust's lock on a standard stream. Its holder may be waiting for the worker that logs, or be a
/// thread that a forked child does not have.
fn write_unlocked(stream: impl AsRawFd, line: &[u8]) -> io::Result<()> {
    // SAFETY: the file is never dropped, so the descriptor stays the stream's.
    ManuallyDrop::new(unsafe { File::from_raw_fd(stream.as_raw_fd()) }).write_all(line)
}

/// Appending lets several ranks share one file.
fn open(name: &str) -> Option<File> {
    let file = File::options().append(true).create(true).open(name);
    file.inspect_err(|cause| {
        let complaint = format_args!("UCX_LOG_FILE: cannot open {name:?}: {cause}; using stderr");
        let _ = write_unlocked(io::stderr(), super::line(super::Level::Warn, complaint).as_bytes());
    })
    .ok()
}

/// `pattern` with UCX's substitutions made.
fn fill(pattern: &str) -> String {
    let mut parts = pattern.split('%');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        name += &match part.chars().next().and_then(substitute) {
            Some(text) => text + &part[1..],
            None => format!("%{part}"),
        };
    }
    name
}

fn substitute(letter: char) -> Option<String> {
    let last_part = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    Some(match letter {
        'p' => std::process::id().to_string(),
        'h' => gethostname().unwrap_or_default().to_string_lossy().split('.').next()?.to_owned(),
        'c' => {
            let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
            let first = (0..CpuSet::count()).find(|&it| allowed.is_set(it) == Ok(true));
            format!("{:02}", first.unwrap_or(0))
        }
        't' => local_time(),
        'u' => match User::from_uid(geteuid()) {
            Ok(Some(user)) => last_part(user.name.as_ref()),
            _ => geteuid().to_string(),
        },
        'i' => geteuid().to_string(),
        'e' => last_part(&std::env::current_exe().unwrap_or_default()),
        _ => return None,
    })
}

fn local_time() -> String {
    let (mut text, format) = ([0u8; 32], c"%Y-%m-%d-%H-%M-%S");
    // SAFETY: zeroes are a valid `tm`, and each call writes only to our own variables, within the
    // length that it is given.
    unsafe {
        let (now, mut parts) = (libc::time(std::ptr::null_mut()), std::mem::zeroed());
        libc::localtime_r(&now, &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &parts);
    }
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_line_does_not_wait_for_a_stream_that_the_application_has_locked() {
        for destination in [Destination::Stdout, Destination::Default] {
            set_destination(&destination);
            let _locks = (io::stdout().lock(), io::stderr().lock());
            let (report, written) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                write("");
                report.send(())
            });
            assert_eq!(written.recv_timeout(Duration::from_secs(20)), Ok(()), "{destination:?}");
        }
    }
}
