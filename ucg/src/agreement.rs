//! The steps by which a group sets things up: all ranks get everyone's value, or all get one error.
//!
//! Each rank gathers what every rank is doing and how its part went, and so all judge alike. A rank
//! that is missing or lost breaks the group for good, as the ranks no longer know which step the
//! others are at.

use std::sync::Mutex;
use std::time::Duration;

use ucs::{Error, ErrorKind, Result, error, lock};

use crate::api::{Arguments, Collective};
use crate::collective::{Kind, Team};
use crate::packing::{decode, encode, garbled, pack, unpack_exactly};
use crate::polling::spin_with;
use crate::roll_call;

/// An offer's length and its first bytes, which for many steps are all.
const HEAD: usize = 48;
const LONGEST_OFFER: usize = 1 << 20;

/// One rank's side of a group's steps.
pub struct Steps {
    team: Team,
    timeout: Duration,
    /// What has broken the group. It is held throughout a step.
    failure: Mutex<Option<Error>>,
}

impl Steps {
    pub fn new(team: Team, timeout: Duration) -> Self {
        Self { team, timeout, failure: Mutex::default() }
    }

    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Gives every rank's value, if all of them have one and describe the step by the same `what`.
    /// Otherwise all get the same error.
    pub fn agree(&self, what: &str, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut failure = lock(&self.failure);
        let offer = pack([what.as_bytes(), &encode(own.as_deref())]);
        match failure.clone().map_or_else(|| self.exchange(what, offer), Err) {
            Ok(offers) => judge(&offers.iter().map(Vec::as_slice).collect::<Vec<_>>()),
            Err(broken) => {
                *failure = Some(broken.clone());
                // This rank's own reason stands whatever has become of the others.
                Err(own
                    .err()
                    .map_or(broken, |own| own.context(format_args!("rank {}", self.team.rank()))))
            }
        }
    }

    /// As [`Steps::agree`], for a part that makes `T` here and shows the others `value` of it.
    pub fn agree_on<T>(
        &self,
        what: &str,
        own: Result<T>,
        value: impl FnOnce(&T) -> Vec<u8>,
    ) -> Result<(T, Vec<Vec<u8>>)> {
        let values = self.agree(what, own.as_ref().map(value).map_err(Error::clone))?;
        Ok((own?, values))
    }

    /// Every rank's offer.
    fn exchange(&self, what: &str, offer: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let mut head = pack([&offer]);
        head.resize(HEAD, 0);
        let heads = self.gather(what, head, &vec![HEAD; self.team.members().len()])?;
        let heads: Vec<_> = heads.chunks(HEAD).filter_map(<[u8]>::split_first_chunk).collect();
        let lens: Vec<_> = heads.iter().map(|it| u32::from_le_bytes(*it.0) as usize).collect();
        if let Some(whole) =
            heads.iter().zip(&lens).map(|(it, &len)| it.1.get(..len).map(Vec::from)).collect()
        {
            return Ok(whole);
        }
        lens.iter().all(|&len| len <= LONGEST_OFFER).then_some(()).ok_or_else(garbled)?;
        let mut all = self.gather(what, offer, &lens)?.into_iter();
        Ok(lens.iter().map(|&len| all.by_ref().take(len).collect()).collect())
    }

    /// An all-gather with a time limit.
    fn gather(&self, what: &str, own: Vec<u8>, lens: &[usize]) -> Result<Vec<u8>> {
        let (team, all) = (&self.team, vec![0u8; lens.iter().sum()]);
        if !roll_call::has_begun(team) {
            let arguments = Arguments::new::<u8>(Kind::AllGather);
            let mut request = Collective::new::<u8>(team, arguments, own, all).counts(lens).start();
            let limit =
                if team.rank() == 0 { self.timeout } else { roll_call::patience(self.timeout) };
            spin_with(
                || team.job().progress(),
                limit,
                || request.is_done() || roll_call::has_begun(team),
            );
            if request.is_done() {
                return Ok(request.wait().map_err(|it| it.error.context(what))?.1);
            }
        }
        let verdict = roll_call::hold(team, what, self.timeout);
        team.stop(verdict.clone());
        Err(verdict)
    }
}

/// Everyone's value, or the error that says most.
fn judge(offers: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let offers =
        offers.iter().map(|offer| unpack_exactly(offer)).collect::<Result<Vec<[_; 2]>>>()?;
    let values: Vec<_> = offers.iter().map(|[_, value]| decode(value)).collect();
    let failures =
        values.iter().enumerate().filter_map(|(rank, value)| Some((rank, value.as_ref().err()?)));
    // What the user has switched off comes before what a machine lacks.
    if let Some((rank, error)) = failures.min_by_key(|(_, it)| it.kind() != ErrorKind::InvalidUsage)
    {
        return Err(error.context(format_args!("rank {rank}")));
    }
    let what = |rank: usize| ucs::printable(offers[rank][0]);
    match (1..offers.len()).find(|&rank| what(rank) != what(0)) {
        Some(rank) => Err(error!(
            InvalidUsage,
            "rank {rank} came to {}, and rank 0 to {}",
            what(rank),
            what(0)
        )),
        None => Ok(values.into_iter().flatten().map(Vec::from).collect()),
    }
}
