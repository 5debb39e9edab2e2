//! Which algorithm each collective takes at each size.

use serde_json::{Value, json};
use ucg::collective::{Kind, Medium, Problem};

/// A table for each collective, among so many `ranks` of this host, and among as many hosts.
pub fn tables(ranks: usize) -> Vec<Value> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let table = |(reach, medium): (&str, Medium), kind: Kind| {
        let best = |len| Problem { kind, ranks, len, is_blind: false, medium }.best();
        let lens =
            [0].into_iter().chain((3..=22).map(|bit| 1 << bit).filter(|_| kind != Kind::Barrier));
        let mut ranges: Vec<_> = lens.map(|len| (len, best(len))).collect();
        ranges.dedup_by_key(|it| it.1);
        let ranges =
            ranges.iter().map(|(start, it)| json!({"start": start, "algorithm": it.to_string()}));
        json!({"reach": reach, "ranks": ranks, "collective": kind.name(), "ranges": Value::from_iter(ranges)})
    };
    let levels = [("host", Medium::SharedMemory { cores }), ("network", Medium::Network)];
    levels.into_iter().flat_map(|level| Kind::ALL.map(|kind| table(level, kind))).collect()
}
