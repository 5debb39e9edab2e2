//! Choosing a protocol by size and memory kind from the transports' stated costs.
//!
//! Each protocol gives a line, time against size, or a reason why it cannot run. The lowest line at
//! each size makes a table. Tables are built once for each distinct set of transports.

mod cost;
mod counters;
mod ledger;
mod report;

use std::fmt;

use ucs::settings::Size;
use ucs::{MemoryKind, Settings};
use uct::{Attributes, Cost, Reach};

pub use self::cost::INLINE;
pub use self::counters::{Counter, Tally};
pub use self::ledger::Ledger;
pub use self::report::TablePrinter;

/// Nanoseconds that the two ends spend on an offer's requests, beside its frames.
const BOOKKEEPING: f64 = 800.0;

/// A way to move a message's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    /// Inside the sending call, from the caller's buffer into the channel.
    Inline,
    /// As one long frame, ahead of the receive.
    Eager,
    /// After the match, straight from buffer to buffer.
    Rendezvous,
    /// After the match, as frames that one side writes while the other reads.
    Pipelined,
    /// As frames, through pinned host memory at each device buffer.
    Staged,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 5] =
        [Self::Inline, Self::Eager, Self::Rendezvous, Self::Pipelined, Self::Staged];

    /// Its name in settings and reports.
    pub fn name(self) -> &'static str {
        ["inline", "eager", "rendezvous", "pipelined", "staged"][self as usize]
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The transports of one connection.
pub struct Candidates<'a> {
    /// The channel's.
    pub channel: &'a Attributes,
    /// The cheapest mover for the sender's memory, or why there is none.
    pub mover: Result<&'a Attributes, String>,
    /// The device's, if a buffer is on one.
    pub device: Option<&'a Attributes>,
}

/// What a choice depends on, beside the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    /// The sender's memory.
    pub from: MemoryKind,
    /// The receiver's memory.
    pub to: MemoryKind,
    /// Whether the receiver is sending too, so that no processor is free to share a copy.
    pub loaded: bool,
    /// Whether the envelope has gone ahead of the data.
    pub offered: bool,
}

impl Case {
    /// A one-way message that has not been sent yet.
    pub fn new(from: MemoryKind, to: MemoryKind) -> Self {
        Self { from, to, loaded: false, offered: false }
    }

    fn index(self) -> usize {
        ((self.from as usize * MemoryKind::ALL.len() + self.to as usize) * 2
            + usize::from(self.loaded))
            * 2
            + usize::from(self.offered)
    }
}

/// A protocol's time in nanoseconds for the sizes below a limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Line {
    pub transport: &'static str,
    pub fixed: f64,
    pub per_byte: f64,
    pub below: usize,
    /// Whether it is chosen wherever it can run, whatever the others cost.
    pub by_rule: bool,
}

impl Line {
    fn at(&self, size: usize) -> f64 {
        self.fixed + self.per_byte * size as f64
    }

    /// The lowest is chosen.
    fn rank(&self, size: usize) -> f64 {
        match (size < self.below, self.by_rule) {
            (false, _) => f64::INFINITY,
            (true, true) => 0.0,
            (true, false) => self.at(size),
        }
    }
}

/// The protocol for the sizes from `start` up to the next range.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    /// The smallest size.
    pub start: usize,
    /// The protocol.
    pub protocol: Protocol,
    /// The transport that carries the data.
    pub transport: &'static str,
    line: Line,
}

impl Range {
    /// The estimated time for a message of `size` bytes, in nanoseconds.
    pub fn estimate(&self, size: usize) -> f64 {
        self.line.at(size)
    }
}

/// The choice for every size, in one [`Case`].
#[derive(Clone, Debug)]
pub struct Table {
    /// From size zero upwards.
    pub ranges: Vec<Range>,
    /// Why each of the other protocols is not used.
    pub rejected: Vec<(Protocol, String)>,
    /// The lines of the rendezvous and of the pipelined protocol, if both can run.
    rivals: Option<[Line; 2]>,
}

impl Table {
    /// Builds the table.
    pub fn new(candidates: &Candidates<'_>, case: Case, settings: &Settings) -> Self {
        let (mut lines, mut rejected) = (Vec::new(), Vec::new());
        // The sender chooses to be eager without knowing the receiver's memory or load.
        let usual = Case::new(MemoryKind::Host, MemoryKind::Host);
        let eager_below = (case != usual && case.from == MemoryKind::Host && !case.offered)
            .then(|| Self::new(candidates, usual, settings).beyond(Protocol::Eager));
        for protocol in Protocol::ALL {
            let line = match protocol {
                Protocol::Inline | Protocol::Eager => cost::eager(
                    protocol, candidates, case, settings,
                )
                .map(|line| match eager_below {
                    Some(below) => Line { below: below.min(line.below), by_rule: true, ..line },
                    None => line,
                }),
                Protocol::Rendezvous => cost::direct(candidates, case),
                Protocol::Pipelined | Protocol::Staged => {
                    cost::pipelined(protocol, candidates, case)
                }
            };
            let bookkeeping = if protocol > Protocol::Eager { BOOKKEEPING } else { 0.0 };
            match line.map(|line| Line { fixed: line.fixed + bookkeeping, ..line }) {
                Ok(line) if settings.protocols.allows(&[protocol.name()]) => {
                    lines.push((protocol, line))
                }
                // Every message needs some way to go, so these two only come last.
                Ok(line) if protocol >= Protocol::Pipelined => {
                    lines.push((protocol, Line { fixed: 1e18, ..line }))
                }
                Ok(_) => rejected.push((protocol, "UCR_PROTOCOLS leaves it out".into())),
                Err(reason) => rejected.push((protocol, reason)),
            }
        }
        let ranges = lowest(&lines);
        let unused = lines
            .iter()
            .filter(|(protocol, _)| ranges.iter().all(|range| range.protocol != *protocol));
        rejected.extend(
            unused.map(|&(protocol, _)| (protocol, "another is faster at every size".into())),
        );
        let line = |wanted| lines.iter().find(|it| it.0 == wanted).map(|it| it.1);
        let rivals = line(Protocol::Rendezvous).zip(line(Protocol::Pipelined)).map(Into::into);
        Self { ranges, rejected, rivals }
    }

    /// The smallest size that takes a protocol listed after `last`.
    fn beyond(&self, last: Protocol) -> usize {
        let later = self.ranges.iter().find(|range| range.protocol > last);
        later.map_or(0, |range| range.start)
    }

    /// The range that holds `size`.
    #[inline]
    pub fn at(&self, size: usize) -> &Range {
        &self.ranges[self.ranges.partition_point(|range| range.start <= size) - 1]
    }
}

/// The lowest line changes only where one ends or two cross.
fn lowest(lines: &[(Protocol, Line)]) -> Vec<Range> {
    let mut sizes = vec![0];
    for (_, a) in lines {
        sizes.push(a.below);
        let crossings = lines.iter().map(|(_, b)| (b.fixed - a.fixed) / (a.per_byte - b.per_byte));
        // Whole KiB keep the switches easy to read, and the estimates are no finer.
        sizes.extend(
            crossings
                .filter(|size| (0.0..1e12).contains(size))
                .map(|size| (size as usize / 1024 + 1) * 1024),
        );
    }
    sizes.sort_unstable();
    let best = |start: usize| {
        let &(protocol, line) =
            lines.iter().min_by(|a, b| a.1.rank(start).total_cmp(&b.1.rank(start)))?;
        (start < usize::MAX).then_some(Range { start, protocol, transport: line.transport, line })
    };
    let mut ranges: Vec<_> = sizes.into_iter().filter_map(best).collect();
    ranges.dedup_by_key(|range| range.protocol);
    ranges
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.ranges.iter().map(|range| {
            format!("from {}: {} ({})", Size(range.start), range.protocol, range.transport)
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(", "))
    }
}

/// Every table for one set of transports, shared by the connections that have that set.
#[derive(Debug)]
pub struct Paths {
    /// The transport of the connection's channel.
    pub channel: Attributes,
    /// The movers that both ends have, each with the reason if it cannot be used.
    pub movers: Vec<(Attributes, Option<String>)>,
    pub(crate) inline_below: usize,
    pub(crate) eager_below: usize,
    /// The same for a worker with many peers, and whether [contention](uct::Contention) may overrule the tables.
    pub(crate) crowded_below: usize,
    pub(crate) may_fetch: bool,
    /// For each kind of memory, the mover that its sends offer.
    mover_for: [Option<u8>; MemoryKind::ALL.len()],
    tables: Vec<Table>,
}

impl Paths {
    pub(crate) fn new(
        channel: Attributes,
        movers: Vec<(Attributes, Option<String>)>,
        devices: &[&Attributes],
        settings: &Settings,
    ) -> Self {
        let mover_for = MemoryKind::ALL.map(|kind| {
            let fit = movers
                .iter()
                .enumerate()
                .filter(|(_, (mover, why))| why.is_none() && mover.memory.contains(&kind));
            fit.max_by(|a, b| a.1.0.cost.bandwidth.total_cmp(&b.1.0.cost.bandwidth))
                .map(|(index, _)| index as u8)
        });
        let mut tables = Vec::new();
        for from in MemoryKind::ALL {
            let mover = mover_for[from as usize]
                .map(|index| &movers[usize::from(index)].0)
                .ok_or_else(|| {
                    let refused = movers.iter().filter(|(mover, _)| mover.memory.contains(&from));
                    let reason = refused
                        .filter_map(|(mover, why)| {
                            Some(format!("{}: {}", mover.name, why.as_ref()?))
                        })
                        .next_back();
                    reason.unwrap_or(format!(
                        "no transport moves {from} memory straight to this peer"
                    ))
                });
            for to in MemoryKind::ALL {
                let kind = if from == MemoryKind::Host { to } else { from };
                let device = devices.iter().copied().find(|device| device.memory.contains(&kind));
                let candidates = Candidates { channel: &channel, mover: mover.clone(), device };
                for (loaded, offered) in
                    [(false, false), (false, true), (true, false), (true, true)]
                {
                    tables.push(Table::new(
                        &candidates,
                        Case { from, to, loaded, offered },
                        settings,
                    ));
                }
            }
        }
        let host = &tables[Case::new(MemoryKind::Host, MemoryKind::Host).index()];
        let [inline_below, eager_below] =
            [Protocol::Inline, Protocol::Eager].map(|it| host.beyond(it));
        let may_fetch = settings.protocols.allows(&[Protocol::Rendezvous.name()]);
        let may_vary = may_fetch
            && channel.reach == Reach::Host
            && settings.rendezvous_threshold.intra.is_none();
        let crowded_below = if may_vary { eager_below.min(INLINE + 1) } else { eager_below };
        Self {
            channel,
            movers,
            inline_below,
            eager_below,
            crowded_below,
            may_fetch,
            mover_for,
            tables,
        }
    }

    /// The table for `case`.
    #[inline]
    pub fn table(&self, case: Case) -> &Table {
        &self.tables[case.index()]
    }

    /// Whether a mover is still the faster for `len` bytes of host memory that need a `registration` first.
    pub(crate) fn repays(&self, registration: Cost, len: usize) -> bool {
        let table = self.table(Case::new(MemoryKind::Host, MemoryKind::Host));
        table.rivals.is_none_or(|rivals| cost::repays(registration, rivals, len))
    }

    pub(crate) fn mover_for(&self, kind: MemoryKind) -> Option<u8> {
        self.mover_for[kind as usize]
    }
}

/// It names the usable transports.
impl fmt::Display for Paths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.channel.name)?;
        self.movers
            .iter()
            .filter(|(_, why)| why.is_none())
            .try_for_each(|(mover, _)| write!(f, ", {}", mover.name))
    }
}
