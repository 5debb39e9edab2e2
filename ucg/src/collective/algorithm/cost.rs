//! What each algorithm costs, and so which one runs. All members of a level reach the same answer.

use std::fmt;

use super::shared::MOST_SHARES;
use crate::collective::call::Kind;

/// What joins the members of a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// The board of one host, on which they have this many cores between them.
    SharedMemory {
        /// At least one.
        cores: usize,
    },
    /// Messages within one host.
    LocalMessages,
    /// Messages between hosts.
    Network,
}

/// A way to carry out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Algorithm {
    /// On the board, each rank that wants a result reads all that it needs.
    Exchange,
    /// On the board, one rank combines everything and publishes the result.
    TwoLevels,
    /// On the board, each rank combines one share.
    Shares,
    Tree,
    Doubling,
    Halving,
    Ring,
    Bruck,
    Direct,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exchange => "one step in shared memory",
            Self::TwoLevels => "two levels in shared memory",
            Self::Shares => "a share each in shared memory",
            Self::Tree => "binomial tree",
            Self::Doubling => "recursive doubling",
            Self::Halving => "recursive halving and doubling",
            Self::Ring => "ring",
            Self::Bruck => "Bruck",
            Self::Direct => "direct",
        })
    }
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// The collective.
    pub kind: Kind,
    /// How many ranks take part.
    pub ranks: usize,
    /// The bytes in one block; the mean, if they differ.
    pub len: usize,
    /// Whether the ranks do not know each other's lengths.
    pub is_blind: bool,
    /// What joins them.
    pub medium: Medium,
}

impl Problem {
    /// Each algorithm that can solve it, with its time in nanoseconds.
    pub fn candidates(&self) -> Vec<(Algorithm, f64)> {
        match self.medium {
            Medium::SharedMemory { cores } if self.kind.has_windows() => self.on_board(cores),
            Medium::Network => self.by_messages(5000.0, 0.1),
            _ => self.by_messages(300.0, 0.1),
        }
    }

    /// The cheapest of them.
    pub fn best(&self) -> Algorithm {
        let best = self.candidates().into_iter().min_by(|a, b| a.1.total_cmp(&b.1));
        best.expect("every collective has an algorithm").0
    }

    fn on_board(&self, cores: usize) -> Vec<(Algorithm, f64)> {
        use Algorithm::*;
        /// In nanoseconds: a cache line's way to another core, and a switch to another rank.
        const LINE: f64 = 60.0;
        const SWITCH: f64 = 1500.0;
        /// Looking at one more rank's slot, and moving a byte.
        const SLOT: f64 = 10.0;
        const BYTE: f64 = 0.02;

        let (n, len, cores) = (self.ranks as f64, self.len as f64, cores as f64);
        let step = if n > cores { SWITCH * (n / cores).ceil() } else { LINE };
        let work = |slots: f64, blocks: f64| slots * SLOT + blocks * len * BYTE;
        // The busiest rank's work, or a core's share of everyone's.
        let time = |steps: f64, most: f64, all: f64| steps * step + most.max(all / cores);
        let each = |steps, work: f64| time(steps, work, n * work);
        let mut all = match self.kind {
            Kind::Barrier | Kind::AllReduce => vec![
                // A line that all ranks read at once is served to one after another.
                (Exchange, each(1.0, work(n + n * n / 32.0, 1.0 + n))),
                (TwoLevels, time(2.0, work(n + 2.0, n + 3.0), work(2.0 * n, 3.0 * n))),
                (Shares, each(2.0, work(2.0 * n + n * n / 32.0, 3.0))),
            ],
            // The ranks that only give do not wait, and so take no turns on a core.
            Kind::Reduce => vec![
                (Exchange, time(0.0, work(n, n), work(n, 2.0 * n))),
                (Shares, time(2.0, work(2.0 * n, 3.0), work(n * n, 2.0 * n + 1.0))),
            ],
            Kind::ReduceScatter => {
                vec![(Shares, each(1.0, work(n, 2.0 * n))), (TwoLevels, f64::MAX)]
            }
            _ => vec![(Exchange, each(1.0, work(n, n)))],
        };
        all.retain(|it| {
            it.0 != Shares || (self.ranks <= MOST_SHARES && self.kind != Kind::Barrier)
        });
        all
    }

    fn by_messages(&self, latency: f64, per_byte: f64) -> Vec<(Algorithm, f64)> {
        use Algorithm::*;
        let n = self.ranks as f64;
        let (log, whole) = (n.log2().ceil(), n.log2().floor());
        // The ranks beyond a power of two add two steps with all the data.
        let extra = 2.0 * (log - whole);
        let time = |steps: f64, blocks: f64| steps * latency + blocks * self.len as f64 * per_byte;
        // Messages that leave together overlap most of their latency.
        let direct = (Direct, time(1.0 + n / 4.0, n - 1.0));
        let most = 2.0 * (n - 1.0) / n;
        match self.kind {
            _ if self.is_blind => vec![direct],
            Kind::Barrier => vec![(Bruck, time(log, 0.0))],
            Kind::Broadcast | Kind::Reduce => {
                vec![(Tree, time(log, log)), (Ring, time(1.25 * n, most))]
            }
            Kind::AllReduce => vec![
                (Doubling, time(whole + extra, 1.25 * whole + extra)),
                (Halving, time(2.0 * whole + extra, most + extra)),
                (Ring, time(2.0 * (n - 1.0), most)),
            ],
            Kind::ReduceScatter => {
                let all = Self { kind: Kind::AllReduce, len: self.len * self.ranks, ..*self };
                let logarithmic =
                    all.by_messages(latency, per_byte).into_iter().filter(|it| it.0 != Ring);
                [(Ring, time(n - 1.0, n - 1.0))].into_iter().chain(logarithmic).collect()
            }
            Kind::AllGather => vec![(Ring, time(n - 1.0, n - 1.0)), (Bruck, time(log, 1.5 * n))],
            Kind::Gather | Kind::Scatter => vec![direct, (Tree, time(log, 2.0 * n))],
            Kind::AllToAll => vec![direct, (Bruck, time(log, n * (1.0 + log)))],
        }
    }
}
