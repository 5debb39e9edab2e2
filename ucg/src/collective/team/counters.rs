//! How many collectives a rank has completed, and on which path.

use std::fmt;

use crate::collective::call::Kind;
use crate::collective::engine::DataPath;

/// A rank's completed collectives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    kinds: [u64; Kind::ALL.len()],
    paths: [u64; 5],
    on_board: u64,
}

impl Counters {
    #[inline(always)]
    pub(super) fn add(&mut self, kind: Kind, has_board: bool, path: DataPath) {
        self.kinds[kind as usize] += 1;
        self.paths[path as usize] += 1;
        self.on_board += u64::from(has_board && kind.has_windows());
    }

    pub(super) fn merge(&mut self, other: &Self) {
        let own = self.kinds.iter_mut().chain(&mut self.paths);
        own.zip(other.kinds.iter().chain(&other.paths)).for_each(|(own, other)| *own += other);
        self.on_board += other.on_board;
    }

    /// Those of one kind.
    pub fn of(&self, kind: Kind) -> u64 {
        self.kinds[kind as usize]
    }

    /// Those that used the host's shared memory.
    pub fn in_shared_memory(&self) -> u64 {
        self.on_board
    }

    /// Those in which GPU kernels worked on the ranks' own buffers.
    pub fn by_kernel(&self) -> u64 {
        self.paths[DataPath::ByKernel as usize] + self.paths[DataPath::SummedAndStaged as usize]
    }

    /// Those whose GPU buffers were copied through the host.
    pub fn staged(&self) -> u64 {
        self.paths[DataPath::Staged as usize] + self.paths[DataPath::SummedAndStaged as usize]
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Kind::ALL.iter().try_for_each(|&kind| write!(f, "{kind}={} ", self.of(kind)))?;
        write!(
            f,
            "shared-memory={} gpu-kernel={} gpu-staged={}",
            self.on_board,
            self.by_kernel(),
            self.staged()
        )
    }
}
