//! Finding out who has not come to a step, once its time is up.
//!
//! Rank 0 asks every rank, and tells them all which have not answered. The others wait twice as
//! long, and then take rank 0 itself to be missing. A rank that comes late finds the verdict, and
//! so fails as the others have.

use std::time::{Duration, Instant};

use ucp::Tags;
use ucs::{Error, Result, error};

use crate::collective::Team;
use crate::packing::{decode, encode, garbled};

/// Rank 0's question, and a rank's answer.
const PRESENT: u8 = 2;
const VERDICT: u8 = 3;
/// The longest that rank 0 waits for the answers.
const GRACE: Duration = Duration::from_secs(2);
/// How many missing ranks an error lists.
const MOST_NAMED: usize = 16;

/// Says that these ranks did not come to `what`.
pub fn missing(ranks: &[usize], what: &str, timeout: Duration) -> Error {
    let named: Vec<_> = ranks.iter().take(MOST_NAMED).map(usize::to_string).collect();
    let more = match ranks.len() - named.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let (noun, named) = (if ranks.len() == 1 { "rank" } else { "ranks" }, named.join(", "));
    error!(
        TimedOut,
        "{noun} {named}{more} did not come to {what} within {timeout:?} (UCR_GROUP_TIMEOUT)"
    )
}

/// How long the others wait for rank 0, which may come at the last moment and then wait as long
/// again.
pub fn patience(timeout: Duration) -> Duration {
    timeout.saturating_mul(2).saturating_add(timeout / 8)
}

/// Whether another rank has given up on a step.
pub fn has_begun(team: &Team) -> bool {
    let either = Tags { tag: team.spare_tag(PRESENT), mask: !u64::from(PRESENT ^ VERDICT) };
    matches!(team.job().worker().probe(either).now(), Ok(Some(_)))
}

/// Takes this rank's part, and gives the error that all get.
pub fn hold(team: &Team, what: &str, timeout: Duration) -> Error {
    let others = 1..team.members().len();
    let tell = |rank: usize, tag: u8, bytes: Vec<u8>| {
        _ = team.endpoint(rank).map(|it| it.send(team.spare_tag(tag), bytes).start());
    };
    let hear = |rank: usize, tag: u8, patience: Duration| -> Result<Vec<u8>> {
        let message = team.endpoint(rank)?.claim(team.spare_tag(tag)).wait_for(patience)?;
        message.bytes().map(Vec::from).ok_or_else(garbled)
    };
    let verdict_of = |rank, patience| decode(&hear(rank, VERDICT, patience).ok()?).err();
    let has_begun = has_begun(team);
    if team.rank() != 0 {
        let told = has_begun.then(|| {
            tell(0, PRESENT, Vec::new());
            verdict_of(0, timeout + GRACE)
        });
        return told.flatten().unwrap_or_else(|| {
            // Should rank 0 come after all, it must not take the step to have succeeded.
            let verdict = missing(&[0], what, timeout);
            tell(0, VERDICT, encode(Err(&verdict)));
            verdict
        });
    }
    others.clone().for_each(|rank| tell(rank, PRESENT, Vec::new()));
    let verdict = if has_begun {
        missing(&[0], what, timeout)
    } else {
        let end = Instant::now() + GRACE.min(timeout / 2);
        let is_absent = |&rank: &usize| {
            hear(rank, PRESENT, end.saturating_duration_since(Instant::now())).is_err()
        };
        match &others.clone().filter(is_absent).collect::<Vec<_>>()[..] {
            [] => error!(TimedOut, "{what} took longer than {timeout:?} (UCR_GROUP_TIMEOUT)"),
            absent => missing(absent, what, timeout),
        }
    };
    others.for_each(|rank| tell(rank, VERDICT, encode(Err(&verdict))));
    verdict
}
