//! `UCR_REPORT_DIR`: a file with the process's latest snapshot.
//!
//! It is renewed when the last worker closes and when the process exits, and by a service thread at growing intervals, so
//! that a process which is killed leaves most of what it has done. A reader never sees a part of one.
//! One that shows no worker is the last until another is made, as the report may then be written and the folder removed.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use ucs::{OsContext, Result, lock, log, os};

use super::census::{Census, PerProcess};
use crate::snapshot::Snapshot;

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(15);

pub struct Recorder {
    file: PathBuf,
    due: Instant,
    has_exited: bool,
    is_quiet: bool,
    /// How many workers had been made when the file last showed none open.
    workers_ended: u64,
}

static RECORDER: PerProcess<Mutex<Option<Recorder>>> = PerProcess::new();

impl Recorder {
    /// Has the process keep its file in `directory`, unless it has one.
    pub fn start(directory: &Path) -> Result<()> {
        extern "C" fn at_exit() {
            ucs::contain_panic(|| {
                if let Some(recorder) = &mut *lock(RECORDER.get()) {
                    recorder.has_exited = true;
                    recorder.write();
                    // A later exit handler may yet close the workers, when the folder has rightly gone.
                    recorder.is_quiet = true;
                }
            });
        }
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| os::at_exit(at_exit));
        let name = format!("{}-{:016x}.json", std::process::id(), os::random_id()?);
        let file = std::path::absolute(directory.join(name)).os("find UCR_REPORT_DIR")?;
        lock(RECORDER.get()).get_or_insert(Self {
            file,
            due: Instant::now(),
            has_exited: false,
            is_quiet: false,
            workers_ended: 0,
        });
        Ok(())
    }

    /// Renews the file, if there is one.
    pub fn record() {
        lock(RECORDER.get()).iter_mut().for_each(Self::write);
    }

    /// Renews it if that is due, and returns when it next is.
    pub fn record_if_due(now: Instant) -> Option<Instant> {
        let mut recorder = lock(RECORDER.get());
        let recorder = recorder.as_mut().filter(|it| !it.has_exited)?;
        if recorder.due <= now {
            recorder.write();
        }
        Some(recorder.due)
    }

    fn write(&mut self) {
        let census = Census::get();
        self.due = Instant::now() + (census.age() / 8).clamp(SHORTEST, LONGEST);
        let workers_made = census.workers_made();
        if workers_made == self.workers_ended {
            return;
        }
        let snapshot = Snapshot { has_exited: self.has_exited, ..census.snapshot() };
        // It would lack that worker's traffic, which the last one has.
        if snapshot.workers.iter().any(|it| it.is_locked) && self.file.exists() {
            return;
        }
        let draft = self.file.with_extension("draft");
        let written = serde_json::to_vec(&snapshot)
            .map_err(Into::into)
            .and_then(|text| std::fs::write(&draft, text))
            .and_then(|()| std::fs::rename(&draft, &self.file));
        if written.is_ok() && snapshot.workers.is_empty() {
            self.workers_ended = workers_made;
        }
        if let Err(error) = written.os(format_args!("write {}", self.file.display()))
            && !std::mem::replace(&mut self.is_quiet, true)
        {
            log!(
                Warn,
                "the report will lack this process: {error}; all hosts must share its folder"
            );
        }
    }
}
