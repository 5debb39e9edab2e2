//! The one collective step, on which all others are built.
//!
//! Every rank tells rank 0 what it is doing and how its part went. Rank 0 decides, and tells them all:
//! everyone's value, or one error. A rank that is missing or lost breaks the group for good, as the
//! ranks no longer know which step the others are at.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ucp::{Endpoint, Message, Tags};
use ucs::{Error, ErrorKind, Result, error, lock};

use crate::executor::spin;

/// The tag of a rank's notice that it has stopped waiting. Steps are numbered from 1.
const GAVE_UP: u64 = 0;
/// How many missing ranks an error lists.
const MOST_NAMED: usize = 16;

/// A list of byte strings, each after its length.
pub fn pack<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.as_ref().len() as u32).to_le_bytes());
        bytes.extend(part.as_ref());
    }
    bytes
}

pub fn unpack(mut bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let mut parts = Vec::new();
    while let Some((len, rest)) = bytes.split_first_chunk() {
        let part;
        (part, bytes) =
            rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(garbled)?;
        parts.push(part);
    }
    Ok(parts)
}

/// A list that must have `N` parts.
pub fn unpack_exactly<const N: usize>(bytes: &[u8]) -> Result<[&[u8]; N]> {
    unpack(bytes)?.try_into().map_err(|_| garbled())
}

pub fn garbled() -> Error {
    error!(Protocol, "a rank sent a malformed message; all must use one release of UCR")
}

/// A value after a zero, or an error's message after its kind.
pub fn encode(outcome: Result<&[u8], &Error>) -> Vec<u8> {
    match outcome {
        Ok(value) => [&[0], value].concat(),
        Err(error) => [&[error.kind() as u8], error.to_string().as_bytes()].concat(),
    }
}

pub fn decode(bytes: &[u8]) -> Result<&[u8]> {
    match bytes.split_first().ok_or_else(garbled)? {
        (0, value) => Ok(value),
        (&kind, text) => Err(Error::new(ErrorKind::from_code(kind), String::from_utf8_lossy(text))),
    }
}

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

/// How long the others wait for rank 0, which may come at the last moment and then wait as long again.
pub fn patience(timeout: Duration) -> Duration {
    timeout.saturating_mul(2).saturating_add(timeout / 8)
}

/// The data of a `message`, unless that takes longer than `timeout`, as it does if its sender stops.
pub fn take(message: Message, from: &Endpoint, timeout: Duration) -> Result<Vec<u8>> {
    let mut request = message.into_vec();
    match spin(from.worker(), timeout, || request.is_done()) {
        true => Ok(request.wait()?),
        false => Err(error!(TimedOut, "its message did not arrive whole within {timeout:?}")),
    }
}

/// One rank's side of a group's steps.
pub struct Steps {
    pub rank: usize,
    /// Each connects when it is first used.
    pub peers: Vec<Endpoint>,
    timeout: Duration,
    /// How many there have been, or what broke the group. It is held throughout a step.
    count: Mutex<Result<u64>>,
}

impl Steps {
    pub fn new(rank: usize, peers: Vec<Endpoint>, timeout: Duration) -> Self {
        Self { rank, peers, timeout, count: Mutex::new(Ok(0)) }
    }

    /// Gives every rank's value, if all of them have one and describe the step by the same `what`.
    /// Otherwise all get the same error.
    pub fn agree(&self, what: &str, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mut count = lock(&self.count);
        let offer = pack([what.as_bytes(), &encode(own.as_deref())]);
        let verdict = count.clone().and_then(|done| {
            *count = Ok(done + 1);
            let step = if self.rank == 0 { Self::lead } else { Self::follow };
            step(self, done + 1, what, offer)
        });
        match verdict {
            Ok(verdict) => Ok(unpack(decode(&verdict)?)?.into_iter().map(Vec::from).collect()),
            Err(broken) => {
                *count = Err(broken.clone());
                // This rank's own reason stands whatever has become of the others.
                Err(own.err().map_or(broken, |own| own.context(format_args!("rank {}", self.rank))))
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

    fn receive(&self, rank: usize, tags: Tags, timeout: Duration) -> Result<(u64, Vec<u8>)> {
        let message = self.peers[rank].claim(tags).wait_for(timeout)?;
        Ok((message.envelope().tag, take(message, &self.peers[rank], self.timeout)?))
    }

    fn lead(&self, step: u64, what: &str, own: Vec<u8>) -> Result<Vec<u8>> {
        let others = &self.peers[1..];
        let verdict = self.collect(step, what, own).map(|offers| encode(judge(&offers).as_deref()));
        let (tag, bytes): (_, std::sync::Arc<[u8]>) = match &verdict {
            Ok(verdict) => (step, verdict[..].into()),
            Err(broken) => (GAVE_UP, encode(Err(broken)).into()),
        };
        let send = |peer: &Endpoint| peer.send(tag, bytes.clone()).timeout(self.timeout).start();
        let sends: Vec<_> = others.iter().map(send).collect();
        // A long verdict must have left before this rank may. One that was lost shows in the next step.
        sends.into_iter().filter(|_| verdict.is_ok()).for_each(|send| _ = send.wait());
        verdict
    }

    fn collect(&self, step: u64, what: &str, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (start, mut offers, mut absent) = (Instant::now(), vec![own], Vec::new());
        for rank in 1..self.peers.len() {
            match self.receive(rank, step.into(), self.timeout.saturating_sub(start.elapsed())) {
                Ok((_, offer)) => offers.push(offer),
                Err(error) if error.kind() == ErrorKind::TimedOut => absent.push(rank),
                Err(error) => return Err(lost(rank, what, &error)),
            }
        }
        if let Some(notice) = self.peers[0].worker().claim(GAVE_UP).now()? {
            decode(&notice.into_vec().wait()?)?;
        }
        if absent.is_empty() { Ok(offers) } else { Err(missing(&absent, what, self.timeout)) }
    }

    fn follow(&self, step: u64, what: &str, offer: Vec<u8>) -> Result<Vec<u8>> {
        drop(self.peers[0].send(step, offer).start());
        match self.receive(0, Tags::ANY, patience(self.timeout)) {
            Ok((GAVE_UP, broken)) => decode(&broken).and(Err(garbled())),
            Ok((_, verdict)) => Ok(verdict),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                // Should rank 0 come after all, it must not take the step to have succeeded.
                let broken = missing(&[0], what, self.timeout);
                drop(self.peers[0].send(GAVE_UP, encode(Err(&broken))).start());
                Err(broken)
            }
            Err(error) => Err(lost(0, what, &error)),
        }
    }
}

fn lost(rank: usize, what: &str, cause: &Error) -> Error {
    error!(PeerLost, "rank {rank} was lost before {what}: {cause}")
}

/// Everyone's value as a list, or the error that says most.
fn judge(offers: &[Vec<u8>]) -> Result<Vec<u8>> {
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
    let what = |rank: usize| String::from_utf8_lossy(offers[rank][0]);
    match (1..offers.len()).find(|&rank| what(rank) != what(0)) {
        Some(rank) => Err(error!(
            InvalidUsage,
            "rank {rank} came to {}, and rank 0 to {}",
            what(rank),
            what(0)
        )),
        None => Ok(pack(values.into_iter().flatten())),
    }
}
