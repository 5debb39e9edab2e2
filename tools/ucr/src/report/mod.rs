//! The report of a job: a page and its data, made from the snapshots that the job's processes keep in a folder.

mod folder;
mod heat;
mod page;
mod summary;

use std::path::PathBuf;

use ucs::Result;

pub use self::folder::Folder;

/// Write the report of a job that still runs, or whose `ucr run --report` was killed
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr report job.html    from what the processes have left in job.html.parts")]
pub struct Options {
    /// What `ucr run --report` was given
    file: PathBuf,
}

pub fn write(options: &Options) -> Result<()> {
    let folder = Folder::of(&options.file)?;
    folder.check_owner()?;
    folder.write(None)
}
