//! A report's files: the page `FILE`, its data `FILE.json`, and the folder `FILE.parts` with each process's snapshot.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use ucp::Snapshot;
use ucs::{OsContext, Result, error};

use super::page;
use super::summary::{Summary, is_complete};
use crate::{diagnosis, tell};

/// How long rank 0 waits for the last snapshots of the others, and its pause between looks.
const GRACE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);
const LOCK: &str = "lock";
/// A snapshot is only for its own user, as an answer to `ucr inspect` is.
const PRIVATE: u32 = 0o700;

pub struct Folder {
    page: PathBuf,
    data: PathBuf,
    parts: PathBuf,
    /// Held by the `ucr run` that will write the page.
    lock: Option<File>,
    snapshots: BTreeMap<PathBuf, Snapshot>,
}

/// Whether a process has given a file this name.
fn is_part(file: &Path) -> bool {
    let name = file.file_stem().and_then(|it| it.to_str()?.split_once('-'));
    name.is_some_and(|(process, id)| process.parse::<u32>().is_ok() && id.len() == 16)
}

/// Fails if writing `file` would lose anything but an earlier report, which `is_report` knows by how it begins.
fn check_replaceable(file: &Path, is_report: fn(&str) -> bool) -> Result<()> {
    let Ok(found) = fs::metadata(file) else { return Ok(()) };
    if found.is_file() {
        let mut start = Vec::new();
        let read = File::open(file).and_then(|it| it.take(1 << 16).read_to_end(&mut start));
        if read.os(format_args!("read {file:?}"))? == 0
            || is_report(&String::from_utf8_lossy(&start))
        {
            return Ok(());
        }
    }
    Err(error!(
        InvalidInput,
        "{file:?} exists and is no report of UCR's; move it, or choose another name"
    ))
}

impl Folder {
    pub fn of(file: &Path) -> Result<Self> {
        let page = std::path::absolute(file).os(format_args!("find {file:?}"))?;
        if page.is_dir() || page.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(error!(InvalidInput, "{file:?} is a folder; name a file, as in job.html"));
        }
        let parts = page.with_added_extension("parts");
        let data = page.with_added_extension("json");
        let folder = Self { page, data, parts, lock: None, snapshots: BTreeMap::new() };
        folder.check_files().map(|()| folder)
    }

    fn check_files(&self) -> Result<()> {
        check_replaceable(&self.page, page::begins)?;
        check_replaceable(&self.data, Summary::begins)
    }

    /// Makes the folder of snapshots, and returns its path.
    pub fn make(&self) -> Result<&Path> {
        match DirBuilder::new().mode(PRIVATE).create(&self.parts) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.check_owner()?;
                // Some file systems have no modes.
                let _ = fs::set_permissions(&self.parts, Permissions::from_mode(PRIVATE));
            }
            made => made.os(format_args!("make {:?} for the report", self.parts))?,
        }
        Ok(&self.parts)
    }

    /// Fails unless a folder that was there already is this user's.
    pub fn check_owner(&self) -> Result<()> {
        let parts = &self.parts;
        let found = fs::symlink_metadata(parts).os(format_args!("read {parts:?}"))?;
        if !found.is_dir() || found.uid() != ucs::os::user() {
            return Err(error!(
                AccessDenied,
                "{parts:?} is not a folder of yours, but a link, a file or another user's"
            ));
        }
        Ok(())
    }

    /// Takes the folder for a new job. A process of that job which has a worker open writes again.
    pub fn claim(&mut self) -> Result<()> {
        let path = self.parts.join(LOCK);
        let mut options = File::options();
        options.write(true).create(true).truncate(false).custom_flags(nix::libc::O_NOFOLLOW);
        let lock = options.open(&path).os(format_args!("write {path:?}"))?;
        // Some shared file systems have no locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(error!(
                InUse,
                "another job is writing {:?}; choose another name", self.page
            ));
        }
        self.lock = Some(lock);
        self.files("json")?
            .iter()
            .try_for_each(|it| fs::remove_file(it).os(format_args!("remove {it:?}")))
    }

    fn files(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let all = fs::read_dir(&self.parts).os(format_args!("read {:?}", self.parts))?;
        let all = all.flatten().map(|it| it.path());
        Ok(all
            .filter(|it| is_part(it) && it.extension().is_some_and(|it| it == extension))
            .collect())
    }

    /// Reads the snapshots that may have changed, and returns why some cannot be.
    fn read(&mut self) -> Result<Vec<ucs::Error>> {
        let mut errors = Vec::new();
        for file in self.files("json")? {
            if self.snapshots.get(&file).is_some_and(|it| it.has_exited) {
                continue;
            }
            match fs::read(&file).os("read it").and_then(|text| diagnosis::parse(&text)) {
                Ok(all) => self.snapshots.extend(all.into_iter().map(|it| (file.clone(), it))),
                Err(error) => errors.push(error.context(format_args!("{file:?} is left out"))),
            }
        }
        Ok(errors)
    }

    /// Gives all the `ranks` a moment to end.
    pub fn await_ranks(&mut self, ranks: u32) -> Result<()> {
        let deadline = Instant::now() + GRACE;
        while self.read().map(|_| Instant::now() < deadline)?
            && !self.snapshots.is_empty()
            && (self.snapshots.len() < ranks as usize || !self.snapshots.values().all(is_complete))
        {
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    /// Writes the page and its data. Once the job has its `status`, the snapshots go if they have no more to tell.
    pub fn write(mut self, status: Option<ExitStatus>) -> Result<()> {
        let errors = self.read()?;
        errors.iter().take(3).for_each(tell);
        let summary =
            Summary::new(std::mem::take(&mut self.snapshots).into_values().collect(), status);
        let data = serde_json::to_vec(&summary).map_err(io::Error::from).os("write JSON")?;
        let page = page::render(&summary);
        // The job itself may have written one.
        self.check_files()?;
        for (file, content) in [(&self.data, &data[..]), (&self.page, page.as_bytes())] {
            fs::write(file, content).os(format_args!("write {file:?}"))?;
        }
        tell(format_args!("the report is in {}", self.page.display()));
        if self.lock.is_some() && errors.is_empty() && summary.is_complete {
            self.clear();
        }
        Ok(())
    }

    /// Removes the folder of snapshots, unless it holds something else.
    pub fn clear(mut self) {
        // NFS keeps a file that is open.
        self.lock = None;
        let own = ["json", "draft"].into_iter().flat_map(|it| self.files(it)).flatten();
        own.chain([self.parts.join(LOCK)]).for_each(|file| _ = fs::remove_file(file));
        let _ = fs::remove_dir(&self.parts);
    }
}
