//! What is known of one process, and reading that from JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ucp::Snapshot;
use ucp::snapshot::{Name, Team, Worker};
use ucs::{Result, error};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Answered,
    /// By a signal or a debugger.
    Stopped,
    Silent,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    pub name: Name,
    pub program: String,
    pub job: Option<String>,
    pub ranks: Option<u32>,
    pub state: Response,
    /// Whether it is blocked on its launcher, as MPICH is in `MPI_Finalize`, unless the kernel would not say.
    pub awaits_launcher: Option<bool>,
    pub snapshot: Option<Snapshot>,
}

impl From<Snapshot> for Process {
    fn from(snapshot: Snapshot) -> Self {
        let Snapshot { name, program, job, ranks, .. } = &snapshot;
        let (name, program, job, ranks) = (name.clone(), program.clone(), job.clone(), *ranks);
        Self {
            name,
            program,
            job,
            ranks,
            state: Response::Answered,
            awaits_launcher: Some(false),
            snapshot: Some(snapshot),
        }
    }
}

impl Process {
    pub fn workers(&self) -> &[Worker] {
        self.snapshot.as_ref().map_or(&[], |it| &it.workers)
    }

    pub fn teams(&self) -> &[Team] {
        self.snapshot.as_ref().map_or(&[], |it| &it.teams)
    }
}

/// The objects in `text`, of which there is at least one. One of another version is `Unsupported`.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<Vec<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let garbled = |cause: serde_json::Error| {
        error!(InvalidInput, "it is not UCR's JSON: {}", ucs::printable(cause.to_string()))
    };
    let (objects, ours) = (|| serde_json::Deserializer::from_slice(text), Snapshot::VERSION);
    for object in objects().into_iter() {
        let Versioned { version } = object.map_err(garbled)?;
        if version != ours {
            return Err(error!(
                Unsupported,
                "its format has version {version}, and this UCR reads {ours}; use the job's own `ucr`"
            ));
        }
    }
    let all: Vec<T> = objects().into_iter().collect::<Result<_, _>>().map_err(garbled)?;
    if all.is_empty() { Err(error!(InvalidInput, "it is empty")) } else { Ok(all) }
}
