//! Amounts and lists as people read them.

use ucp::snapshot::Name;
use ucs::Identity;

/// The most runs of ranks, or processes, that a list names.
const NAMED: usize = 6;

/// To three figures, in the largest of `units` that leaves one before the point.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
}

pub fn number(count: u64) -> String {
    scaled(count as f64, 1000.0, &["", " k", " M", " G", " T", " P", " E"])
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..9.95 => format!("{seconds:.1} s"),
        ..119.5 => format!("{seconds:.0} s"),
        ..7170.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

/// As in "1 rank" and "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{count} {noun}{ending}")
}

/// As in "a, b and c", or "a, b and 7 more".
pub fn listed(mut items: Vec<String>, more: usize) -> String {
    items.extend((more > 0).then(|| format!("{more} more")));
    match items.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// By its rank alone, if it has one.
pub fn short(name: &Name) -> String {
    name.rank.map_or_else(|| long(name), |rank| format!("rank {rank}"))
}

/// As the log has it.
pub fn long(name: &Name) -> String {
    Identity::new(&name.host, name.process, name.rank).to_string()
}

/// As in "ranks 0-5, 7 and 9".
pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(std::collections::BTreeSet::from_iter(ranks));
    let runs = ranks.chunk_by(|&earlier, &next| earlier + 1 == next);
    let mut runs = runs.flat_map(|run| run.chunks(if run.len() == 2 { 1 } else { run.len() }));
    let named = Vec::from_iter(runs.by_ref().take(NAMED).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }));
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", listed(named, runs.map(<[u32]>::len).sum()))
}

pub fn names<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    let names = std::collections::BTreeSet::from_iter(names);
    match names.iter().map(|it| it.rank).collect::<Option<Vec<_>>>() {
        Some(all) => ranks(all),
        None => {
            let named = names.iter().take(NAMED).map(|it| short(it));
            listed(named.collect(), names.len().saturating_sub(NAMED))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_and_large_amounts_are_short() {
        assert_eq!(ranks([3]), "rank 3");
        assert_eq!(ranks([9, 0, 1, 2, 5, 6]), "ranks 0-2, 5, 6 and 9");
        assert_eq!(ranks((0..100).step_by(2)), "ranks 0, 2, 4, 6, 8, 10 and 44 more");
        assert_eq!([0, 999, 1536, 1 << 20].map(bytes), ["0 B", "999 B", "1.50 KiB", "1 MiB"]);
        assert_eq!([0.25, 59.0, 600.0].map(duration), ["0.2 s", "59 s", "10 min"]);
    }
}
