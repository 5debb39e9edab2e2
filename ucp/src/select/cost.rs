//! Each protocol's time against size, from the transports' stated costs, or why it cannot run.

use ucs::settings::Thresholds;
use ucs::{MemoryKind, Settings};
use uct::{Cost, Reach};

use super::{Candidates, Case, Line, Protocol};

/// MPI programs count on sends of up to this size completing before their receive is posted.
pub const INLINE: usize = 8 * 1024;
/// Nanoseconds for each byte of the extra copy that a message costs if it beats its receive, taking
/// that to be one message in 25.
const KEEPING: f64 = 0.004;
/// Unless a threshold is set, no longer message is eager: a few would use up a connection's credit.
const LONGEST: usize = 256 * 1024;
/// Nanoseconds that a sender on this host loses in taking back the lines of its private cache that a
/// mover has read, when it next writes its buffer. Ranks that exchange data soon do.
const TAKING_BACK: f64 = 12_000.0;
/// Nanoseconds that a processor takes to copy a byte of a long message, which has left its caches.
const COPYING: f64 = 0.17;

/// Whether `direct` beats `pipelined` for `len` bytes though a buffer needs a `registration` first. An adapter may be
/// faster than the processors that fill and empty its channel.
pub(super) fn repays(registration: Cost, [direct, pipelined]: [Line; 2], len: usize) -> bool {
    let registering = registration.overhead + len as f64 / registration.bandwidth;
    let copied = Line { per_byte: pipelined.per_byte.max(COPYING), ..pipelined };
    direct.at(len) + registering < copied.at(len)
}

pub(super) fn eager(
    protocol: Protocol,
    candidates: &Candidates<'_>,
    case: Case,
    settings: &Settings,
) -> Result<Line, String> {
    if case.offered || case.from != MemoryKind::Host {
        return Err("it needs data that is in host memory before the envelope leaves".into());
    }
    let (channel, Thresholds { intra, inter }) =
        (candidates.channel, settings.rendezvous_threshold);
    let threshold = if channel.reach == Reach::Network { inter } else { intra }.map(|size| size.0);
    let longest = if protocol == Protocol::Inline { INLINE } else { channel.max_frame };
    let below = threshold.unwrap_or(LONGEST + 1).min(longest + 1);
    // Where the choice is a rule and not an estimate, keeping the message is not held against it.
    let by_rule = protocol == Protocol::Inline || threshold.is_some();
    let per_byte = 1.0 / channel.cost.bandwidth + if by_rule { 0.0 } else { KEEPING };
    Ok(Line {
        transport: channel.name,
        fixed: channel.cost.latency + channel.cost.overhead,
        per_byte,
        below,
        by_rule,
    })
}

pub(super) fn direct(candidates: &Candidates<'_>, case: Case) -> Result<Line, String> {
    let (mover, channel) = (candidates.mover.clone()?, candidates.channel.cost);
    if !mover.memory.contains(&case.to) {
        return Err(format!("{} does not write {} memory", mover.name, case.to));
    }
    let shares_lines = case.loaded
        && case.from == MemoryKind::Host
        && candidates.channel.reach == Reach::Host
        && mover.reach == Reach::Host;
    let taking_back = if shares_lines { TAKING_BACK } else { 0.0 };
    Ok(Line {
        transport: mover.name,
        fixed: taking_back
            + 2.0 * (channel.latency + channel.overhead)
            + mover.cost.latency
            + mover.cost.overhead,
        per_byte: 1.0 / mover.cost.bandwidth,
        below: usize::MAX,
        // Staging would take device memory through the host, and hold up both devices' streams.
        by_rule: case.from != MemoryKind::Host,
    })
}

pub(super) fn pipelined(
    protocol: Protocol,
    candidates: &Candidates<'_>,
    case: Case,
) -> Result<Line, String> {
    let devices = [case.from, case.to].iter().filter(|&&kind| kind != MemoryKind::Host).count();
    match (protocol, devices) {
        (Protocol::Staged, 0) => return Err("both buffers are in host memory".into()),
        (Protocol::Pipelined, 1..) => return Err("a buffer is in device memory".into()),
        _ => {}
    }
    let (channel, cost) = (candidates.channel, candidates.channel.cost);
    // A processor that is sending too must make its share of both copies.
    let sharing = if case.loaded { 2.0 } else { 1.0 };
    let staging =
        candidates.device.map_or(0.0, |device| device.cost.latency + device.cost.overhead);
    Ok(Line {
        transport: channel.name,
        fixed: 3.0 * (cost.latency + cost.overhead) + devices as f64 * staging,
        per_byte: sharing * (1.0 / cost.bandwidth + cost.overhead / channel.fragment as f64),
        below: usize::MAX,
        by_rule: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registration_for_one_transfer_is_repaid_only_by_a_long_message_on_a_fast_link() {
        let registration = Cost { latency: 0.0, overhead: 16_000.0, bandwidth: 16.0 };
        let repays = |gigabits: f64, len| {
            let per_byte = 8.0 / gigabits;
            let line =
                Line { transport: "", fixed: 3000.0, per_byte, below: usize::MAX, by_rule: false };
            repays(registration, [line; 2], len)
        };
        let cases = [(400.0, 64 << 10), (400.0, 1 << 20), (25.0, 1 << 30)];
        assert_eq!(cases.map(|(gigabits, len)| repays(gigabits, len)), [false, true, false]);
    }
}
