//! A process as people know it: its host, its number there, and the rank that a launcher gave it.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::printable;

/// The most bytes of a host's name. Of a longer one the end is kept, which is where such names differ.
const HOST: usize = 40;

/// What a launcher has told a process, through its environment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    /// Its rank.
    pub rank: Option<u32>,
    /// How many ranks the job has.
    pub ranks: Option<u32>,
    /// A name that all the job's ranks have, and no other job's.
    pub job: Option<String>,
}

impl Launch {
    /// The variable by which `ucr run` names a job whose launcher does not.
    pub const JOB: &str = "_UCR_JOB";

    /// The variables in which each launcher gives the rank and, if it does, their number. Launchers nest, as
    /// `torchrun` under `srun` does, so the innermost comes first.
    pub const VARIABLES: [[&str; 2]; 6] = [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        ["PMIX_RANK", ""],
        ["PALS_RANKID", ""],
    ];

    /// This process's.
    pub fn current() -> Self {
        Self::read(|name| std::env::var(name).ok())
    }

    /// That of a process with these variables.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        /// Slurm's steps from this number on are a batch script or a shell, whose task number is no rank.
        const NO_STEP: u32 = 0xffff_fff0;
        let number = |name: &str| variable(name)?.parse::<u32>().ok();
        let pair = |first, second| Some(format!("{}.{}", variable(first)?, variable(second)?));
        let is_step = number("SLURM_STEP_ID").is_some_and(|step| step < NO_STEP);
        let mut known = Self::VARIABLES.into_iter().filter(|&[rank, ranks]| match rank {
            // Alone, so plain a name may be anyone's.
            "RANK" => number(ranks).is_some(),
            "SLURM_PROCID" => is_step,
            _ => true,
        });
        let found = known.find_map(|[rank, ranks]| Some((number(rank)?, number(ranks))));
        let job = variable("PMIX_NAMESPACE")
            .or_else(|| variable("PALS_APID"))
            .or_else(|| pair("MASTER_ADDR", "MASTER_PORT"))
            .or_else(|| variable(Self::JOB))
            .or_else(|| pair("SLURM_JOB_ID", "SLURM_STEP_ID").filter(|_| is_step));
        Self { rank: found.map(|it| it.0), ranks: found.and_then(|it| it.1), job }
    }
}

/// How logs and errors name a process. It may come from a peer, so any bytes are one. The default is unknown.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Identity {
    process: u32,
    /// One more than the rank, or zero.
    rank: u32,
    /// Padded with zeros.
    host: [u8; HOST],
}

impl Default for Identity {
    fn default() -> Self {
        Self { process: 0, rank: 0, host: [0; HOST] }
    }
}

impl Identity {
    /// This process's.
    pub fn current() -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self::new(&host.to_string_lossy(), std::process::id(), Launch::current().rank)
    }

    /// The host's domain is left out.
    pub fn new(host: &str, process: u32, rank: Option<u32>) -> Self {
        let is_numeric = host.parse::<std::net::Ipv4Addr>().is_ok();
        let host = host.split('.').next().filter(|_| !is_numeric).unwrap_or(host);
        let host = &host[host.ceil_char_boundary(host.len().saturating_sub(HOST))..];
        let rank = rank.map_or(0, |it| it.wrapping_add(1));
        let mut new = Self { process, rank, ..Self::default() };
        new.host[..host.len()].copy_from_slice(host.as_bytes());
        new
    }

    /// Its host's name, as [printable] text.
    pub fn host(&self) -> String {
        printable(self.host.split(|&byte| byte == 0).next().unwrap_or_default())
    }

    /// Its process id there, unless it is unknown.
    pub fn process(&self) -> Option<u32> {
        Some(self.process).filter(|&it| it != 0)
    }

    /// Its rank, if it has one.
    pub fn rank(&self) -> Option<u32> {
        { self.rank }.checked_sub(1)
    }

    /// Its bytes, without the zeros at their end.
    pub fn trimmed(&self) -> &[u8] {
        let bytes = self.as_bytes();
        &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    /// Reads what [`Identity::trimmed`] gave, unless it is too long.
    pub fn from_trimmed(bytes: &[u8]) -> Option<Self> {
        let mut new = Self::default();
        new.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(new)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.process(), self.rank()) {
            (Some(process), Some(rank)) => {
                write!(f, "rank {rank} (process {process} on {})", self.host())
            }
            (Some(process), None) => write!(f, "process {process} on {}", self.host()),
            (None, _) => f.write_str("a peer"),
        }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str) -> Launch {
        let all = || variables.split_whitespace().filter_map(|it| it.split_once('='));
        Launch::read(|name| all().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let slurm = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        for (inner, rank, ranks, job) in [
            ("", 1, 2, "9.0"),
            ("RANK=7", 1, 2, "9.0"),
            ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=n", 5, 8, "n"),
            ("PMI_RANK=0 PMI_SIZE=4 _UCR_JOB=j", 0, 4, "j"),
            ("RANK=7 WORLD_SIZE=16 MASTER_ADDR=a MASTER_PORT=1", 7, 16, "a.1"),
        ] {
            let expected = Launch { rank: Some(rank), ranks: Some(ranks), job: Some(job.into()) };
            assert_eq!(launch(&format!("{inner} {slurm}")), expected, "{inner}");
        }
        let pals = Launch { rank: Some(3), ranks: None, job: Some("p".into()) };
        assert_eq!(launch("PALS_RANKID=3 PALS_APID=p _UCR_JOB=j"), pals);
        for script in ["", "SLURM_STEP_ID=4294967290"] {
            assert_eq!(
                launch(&format!("SLURM_JOB_ID=9 SLURM_PROCID=0 {script}")),
                Launch::default()
            );
        }
    }

    #[test]
    fn a_name_is_text_whatever_a_peer_sends() {
        let name = |host: &str, rank| Identity::new(host, 12, rank).to_string();
        assert_eq!(name("node7.example.org", Some(0)), "rank 0 (process 12 on node7)");
        assert_eq!(name("192.0.2.1", None), "process 12 on 192.0.2.1");
        assert_eq!(name("\x1b[2J\n\u{202e}", None), r"process 12 on \u{1b}[2J\n\u{202e}");
        assert!(name(&format!("{}-7", "é".repeat(50)), None).ends_with("é-7"));
        let full = Identity::new(&"x".repeat(99), 1, Some(2));
        assert_eq!(Identity::from_trimmed(full.trimmed()), Some(full));
        assert_eq!(Identity::from_trimmed(&[1; 49]), None);
    }
}
