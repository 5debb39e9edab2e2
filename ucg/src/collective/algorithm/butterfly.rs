//! All-reduce between pairs at doubling distances.
//!
//! That takes a power of two of ranks, so each rank beyond one first hands its data to a neighbour.
//! The lower rank's operand always comes first, so both of a pair get the same bits.

use super::level::Level;
use crate::collective::schedule::{Peer, Region, Schedule};

/// The ranks that take part in the exchanges.
struct Core<'a> {
    level: &'a Level<'a>,
    /// How many of them stand for two.
    pairs: usize,
    me: usize,
    /// Where this rank's sum so far is.
    sum: Region,
    /// Room for a partner's.
    theirs: Region,
}

impl Core<'_> {
    fn bits(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.level.size().ilog2()).map(|bit| 1 << bit)
    }

    fn partner(&self, bit: usize) -> Peer {
        let other = self.me ^ bit;
        self.level.peers[if other < self.pairs { 2 * other + 1 } else { other + self.pairs }]
    }

    /// Sends the partner `given`, and combines what it sends with `kept`.
    fn trade(&self, schedule: &mut Schedule, bit: usize, [given, kept]: [Region; 2], to: Region) {
        let (partner, theirs) = (self.partner(bit), self.theirs.part(0, kept.len));
        schedule.transfer([(partner, given)], [(partner, theirs)]);
        match self.me & bit {
            0 => schedule.reduce(kept, theirs, to),
            _ => schedule.reduce(theirs, kept, to),
        }
    }
}

fn among_core(
    schedule: &mut Schedule,
    level: &Level,
    [input, output]: [Region; 2],
    exchange: impl FnOnce(&mut Schedule, Core),
) {
    let (pairs, me) = (level.size() - (1 << level.size().ilog2()), level.me);
    let neighbour = (me < 2 * pairs).then(|| level.peers[me ^ 1]);
    if let Some(neighbour) = neighbour.filter(|_| me % 2 == 0) {
        schedule.transfer([(neighbour, input)], []);
        return schedule.transfer([], [(neighbour, output)]);
    }
    let theirs = schedule.scratch(input.len);
    let Some(neighbour) = neighbour else {
        return exchange(schedule, Core { level, pairs, me: me - pairs, sum: input, theirs });
    };
    schedule.transfer([], [(neighbour, theirs)]);
    schedule.reduce(theirs, input, output);
    exchange(schedule, Core { level, pairs, me: me / 2, sum: output, theirs });
    schedule.transfer([(neighbour, output)], []);
}

/// Recursive doubling: the fewest steps, each with all the data.
pub fn doubling(schedule: &mut Schedule, level: &Level, input: Region, output: Region) {
    among_core(schedule, level, [input, output], |schedule, mut core| {
        for bit in core.bits() {
            core.trade(schedule, bit, [core.sum; 2], output);
            core.sum = output;
        }
    });
}

/// Recursive halving, and then doubling: twice the steps, with the least data.
pub fn halving(schedule: &mut Schedule, level: &Level, input: Region, output: Region) {
    among_core(schedule, level, [input, output], |schedule, mut core| {
        let (mut mine, mut halves) = (output, Vec::new());
        for bit in core.bits() {
            let side = usize::from(core.me & bit != 0);
            let [sums, results] = [core.sum, mine].map(|it| it.cut(2, level.unit));
            core.trade(schedule, bit, [sums[1 - side], sums[side]], results[side]);
            halves.push((core.partner(bit), results[side], results[1 - side]));
            (core.sum, mine) = (results[side], results[side]);
        }
        for &(partner, mine, theirs) in halves.iter().rev() {
            schedule.transfer([(partner, mine)], [(partner, theirs)]);
        }
    });
}
