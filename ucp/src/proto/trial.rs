//! Choosing between one copy and two by timing both, for a receiver that is sending too.
//!
//! With no processor idle, the kernel's single copy competes with two through the channel. Which is faster
//! turns on the caches that the two cores share and on where the data is, which nothing states. Two copies
//! need the sender's help, so they only show their speed when both ends choose them. Ends that are new
//! therefore try the ways in one order, and later on every process of a host tries each way at the same
//! times of its clock.

use std::time::Duration;

/// How often both ways are tried, and for how long each.
const PERIOD: Duration = Duration::from_millis(64);
const TURN: Duration = Duration::from_millis(1);
/// Receives that always overlap are timed, and may change their way, this often.
const LONGEST_SAMPLE: Duration = Duration::from_millis(5);
/// How many messages take each way before their times are believed.
const FIRST_TRIES: u8 = 4;
/// By how much one copy must win: it leaves the sender's lines in another cache, to be taken back later.
const MARGIN: f32 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    TwoCopies,
    OneCopy,
}

/// What is known of one way, for one class of lengths.
#[derive(Clone, Copy, Default)]
struct Speed {
    tries: u8,
    seconds_per_byte: f32,
}

/// Receives that overlap, and so are timed together.
struct Sample {
    way: Way,
    class: usize,
    start: Duration,
    bytes: usize,
}

/// What a worker has learnt of one copy against two.
#[derive(Default)]
pub struct Trial {
    /// For lengths that differ by up to four times.
    speeds: [[Speed; 2]; 6],
    sample: Option<Sample>,
    /// How many receives have begun and not ended.
    open: usize,
}

impl Trial {
    /// The way for a receive of `len` bytes, which is timed from `now`.
    pub fn begin(&mut self, len: usize, now: Duration) -> Way {
        self.open += 1;
        let class = ((len >> 16).max(1).ilog2() as usize / 2).min(self.speeds.len() - 1);
        let [two, one] = self.speeds[class];
        let way = match now.as_nanos() % PERIOD.as_nanos() / TURN.as_nanos() {
            _ if one.tries < FIRST_TRIES => Way::OneCopy,
            _ if two.tries < FIRST_TRIES => Way::TwoCopies,
            0 => Way::TwoCopies,
            1 => Way::OneCopy,
            _ if MARGIN * one.seconds_per_byte < two.seconds_per_byte => Way::OneCopy,
            _ => Way::TwoCopies,
        };
        self.sample.get_or_insert(Sample { way, class, start: now, bytes: 0 }).way
    }

    /// A receive is over at `now`, having moved `len` bytes.
    pub fn end(&mut self, len: usize, now: Duration) {
        self.open = self.open.saturating_sub(1);
        let is_over = |sample: &mut Sample| {
            sample.bytes += len;
            self.open == 0 || now.abs_diff(sample.start) > LONGEST_SAMPLE
        };
        let Some(sample) = self.sample.take_if(is_over).filter(|it| it.bytes > 0) else { return };
        let measured = now.abs_diff(sample.start).as_secs_f32() / sample.bytes as f32;
        let Speed { tries, seconds_per_byte: known } =
            &mut self.speeds[sample.class][sample.way as usize];
        // Interrupts and page faults only ever add time, so bad news is believed by degrees.
        *known = if *known > 0.0 { measured.min(1.25 * *known) } else { measured };
        *tries = tries.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a second's messages that take one copy, when each way takes so many microseconds.
    fn share(trial: &mut Trial, clock: &mut Duration, micros: [u64; 2]) -> f64 {
        let (end, mut counts) = (*clock + Duration::from_secs(1), [0.0; 2]);
        while *clock < end {
            let way = trial.begin(1 << 20, *clock) as usize;
            *clock += Duration::from_micros(micros[way]);
            trial.end(1 << 20, *clock);
            counts[way] += 1.0;
        }
        counts[1] / (counts[0] + counts[1])
    }

    #[test]
    fn the_faster_way_is_taken_also_after_it_changes() {
        let (mut trial, mut clock) = Default::default();
        assert!(share(&mut trial, &mut clock, [60, 100]) < 0.03);
        assert!(share(&mut trial, &mut clock, [250, 100]) > 0.97);
        assert!(share(&mut trial, &mut clock, [60, 100]) < 0.1);
    }
}
