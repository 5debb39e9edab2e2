//! Keeping memfds open without using up the process's descriptors.
//!
//! A memfd can be passed to a peer only while some descriptor refers to it, and `ulimit -n` bounds each table of
//! descriptors, not each process. So beyond the first few, memfds are kept by threads that have a table of their own
//! and do nothing else. A memfd goes from one table to another by being opened again through `/proc`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use super::limits::descriptor_limits;
use super::{fork_generation, thread};
use crate::{ErrorKind, OsContext, Result, error, lock};

/// So many stay in the process's table, which spares most programs the thread.
const FEW: usize = 32;

/// Any number of memfds, for a few of the process's descriptors.
#[derive(Default)]
pub struct DescriptorStore {
    /// Each memfd in the process's table holds a clone.
    in_process: Arc<()>,
    threads: Mutex<Vec<Weak<TableThread>>>,
}

/// A memfd in a [`DescriptorStore`]. Dropping it closes it.
pub struct StoredDescriptor(Table);

/// The table of descriptors that has it.
enum Table {
    Process { file: OwnedFd, _count: Option<Arc<()>> },
    Thread(Arc<TableThread>, RawFd),
}

impl DescriptorStore {
    /// Takes a memfd. Where no thread can keep it, it stays in the process's table until that is half full.
    pub fn add(&self, file: OwnedFd) -> Result<StoredDescriptor> {
        if Arc::strong_count(&self.in_process) > FEW {
            let is_plentiful =
                || descriptor_limits().is_ok_and(|(soft, _)| (file.as_raw_fd() as u64) < soft / 2);
            match self.move_to_thread(&file) {
                Ok(kept) => return Ok(StoredDescriptor(kept)),
                Err(error) if !is_plentiful() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(StoredDescriptor(Table::Process { file, _count: Some(self.in_process.clone()) }))
    }

    fn move_to_thread(&self, file: &OwnedFd) -> Result<Table> {
        let path = own_table()?.join(file.as_raw_fd().to_string());
        let mut threads = lock(&self.threads);
        threads.retain(|thread| thread.strong_count() > 0);
        for thread in threads.iter().rev().filter_map(Weak::upgrade) {
            match thread.keep(&path) {
                Err(error) if error.kind() == ErrorKind::OutOfResources => {}
                number => return Ok(Table::Thread(thread, number?)),
            }
        }
        let thread = Arc::new(TableThread::start()?);
        threads.push(Arc::downgrade(&thread));
        thread.keep(&path).map(|number| Table::Thread(thread, number))
    }
}

impl StoredDescriptor {
    /// A new descriptor for it, in the process's table.
    pub fn open(&self) -> Result<OwnedFd> {
        match &self.0 {
            Table::Process { file, .. } => file.try_clone().os("copy a descriptor"),
            Table::Thread(thread, number) => reopen(&thread.table.join(number.to_string())),
        }
    }
}

/// A descriptor of any kind, which stays where it is.
impl From<OwnedFd> for StoredDescriptor {
    fn from(file: OwnedFd) -> Self {
        Self(Table::Process { file, _count: None })
    }
}

impl Drop for StoredDescriptor {
    fn drop(&mut self) {
        if let Table::Thread(thread, number) = &self.0 {
            thread.send(Command::Close(*number));
        }
    }
}

/// The folder in which any thread of the process finds this thread's descriptors.
fn own_table() -> Result<PathBuf> {
    fs::canonicalize("/proc/thread-self/fd").os("find /proc/thread-self/fd")
}

fn reopen(path: &Path) -> Result<OwnedFd> {
    let file = File::options().read(true).write(true).open(path);
    file.map(OwnedFd::from).os(format_args!("open {}", path.display()))
}

enum Command {
    Keep(PathBuf, Sender<Result<RawFd>>),
    Close(RawFd),
    Stop,
}

/// A thread with a table of its own. It ends with the last memfd in it.
struct TableThread {
    table: PathBuf,
    commands: Sender<Command>,
    handle: Option<JoinHandle<()>>,
    forks: u32,
}

impl TableThread {
    fn start() -> Result<Self> {
        let ((commands, inbox), (report, started)) = (channel(), channel());
        let handle = Some(thread::spawn("ucr-descriptors", move || {
            let left = leave_the_shared_table();
            _ = report.send(left.as_ref().map_err(Clone::clone).and_then(|_| own_table()));
            serve(&inbox);
        })?);
        let mut thread = Self { table: PathBuf::new(), commands, handle, forks: fork_generation() };
        thread.table = answer(&started)?;
        Ok(thread)
    }

    fn is_inherited(&self) -> bool {
        self.forks != fork_generation()
    }

    fn send(&self, command: Command) {
        if !self.is_inherited() {
            // The thread listens until it is stopped.
            _ = self.commands.send(command);
        }
    }

    fn keep(&self, path: &Path) -> Result<RawFd> {
        let (report, kept) = channel();
        self.send(Command::Keep(path.into(), report));
        answer(&kept)
    }
}

impl Drop for TableThread {
    fn drop(&mut self) {
        self.send(Command::Stop);
        match self.handle.take() {
            Some(handle) if !self.is_inherited() => _ = handle.join(),
            // The thread is the parent's.
            handle => std::mem::forget(handle),
        }
    }
}

fn answer<T>(reports: &Receiver<Result<T>>) -> Result<T> {
    reports.recv().unwrap_or_else(|_| Err(error!(Io, "the thread that keeps descriptors has gone")))
}

/// Gives this thread an empty table. The result fills the numbers of the standard streams, so that no message is ever
/// printed into a memfd.
fn leave_the_shared_table() -> Result<Vec<File>> {
    // SAFETY: the call closes only the copies that it has made for this thread, which nothing owns.
    let status =
        unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    nix::errno::Errno::result(status).os("give a thread its own descriptors (close_range)")?;
    (0..3).map(|_| File::open("/proc").os("open /proc")).collect()
}

fn serve(commands: &Receiver<Command>) {
    let mut files = BTreeMap::new();
    for command in commands {
        match command {
            Command::Keep(path, report) => {
                let kept = reopen(&path)
                    .map(|file| *files.entry(file.as_raw_fd()).insert_entry(file).key());
                _ = report.send(kept);
            }
            Command::Close(number) => _ = files.remove(&number),
            Command::Stop => return,
        }
    }
}
