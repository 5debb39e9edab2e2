//! A group: ranks that know each other's addresses and take collective steps together.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ucp::Context;
use ucs::{Error, Result, error};

use crate::agreement::Steps;
use crate::collective::{Counters, Job, Team};
use crate::directory::Directory;
use crate::meeting;
use crate::packing::{decode, encode, garbled, pack, unpack, unpack_exactly};

/// The bytes that each rank gives to the caller's all-gather.
const INTRODUCTION: usize = 576;
const _: () = assert!(Job::INTRODUCTION + 64 <= INTRODUCTION);

/// One rank's membership of a group. Clones share it, and its windows and communicators keep it.
///
/// Its calls are collective, so one thread makes them at a time. A rank that is lost fails that
/// call and all later ones, with an error that names it. So does one that does not come within
/// `UCR_GROUP_TIMEOUT`, unless the call is a [`Collective`](crate::Collective): those wait for as
/// long as the rank lives.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub steps: Steps,
    pub directory: Directory,
    pub context: Context,
    /// Held throughout a call that takes several steps.
    pub making: Mutex<()>,
}

impl Group {
    /// The most ranks in a group.
    pub const MAX_SIZE: usize = 4096;
    /// The most bytes that a rank gives to [`Group::all_gather`].
    pub const MAX_VALUE: usize = 4096;

    /// All the ranks of a group in this process, in order, to hand to one thread each.
    pub fn threads(context: &Context, size: usize) -> Result<Vec<Self>> {
        check_place(0, size)?;
        Ok(Job::threads(context, size)?.iter().map(|job| Self::of(job.whole())).collect())
    }

    /// Joins the group of the processes that torchrun, mpirun or srun started. See [`Group::meet`].
    pub fn from_launcher(context: &Context, address: &str, secret: &[u8]) -> Result<Self> {
        let (rank, size) = meeting::place(|name| std::env::var(name).ok())?;
        Self::meet(context, rank, size, address, secret)
    }

    /// Joins a group whose rank 0 listens at `address`, a host and a port, until all have come.
    /// Only those who know the job's `secret`, of at least 16 bytes, can join or learn where the
    /// ranks are.
    pub fn meet(
        context: &Context,
        rank: usize,
        size: usize,
        address: &str,
        secret: &[u8],
    ) -> Result<Self> {
        check_place(rank, size)?;
        Self::introduce(context, rank, size, |own| {
            meeting::gather(context, rank, size, address, secret, own)
        })
    }

    /// Joins a group through the caller's all-gather, such as `MPI_Allgather`. That is called once,
    /// with this rank's bytes and room for as many from each rank in order. They hold secrets.
    pub fn from_all_gather(
        context: &Context,
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        Self::introduce(context, rank, size, |own| gather_blocks(own, size, all_gather))
    }

    /// Takes the place of [`Group::from_all_gather`] on a rank that has no context, so that the
    /// others fail with its `reason` instead of waiting.
    pub fn decline(
        reason: &Error,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        gather_blocks(&encode(Err(reason)), size, all_gather).map(drop)
    }

    /// Has `gather` exchange each rank's place and address, or its reason for having none.
    fn introduce(
        context: &Context,
        rank: usize,
        size: usize,
        gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        let place = |rank, size| format!("rank {rank} of {size}");
        let worker = context.worker();
        let own = worker
            .clone()
            .and_then(|it| Ok(pack([place(rank, size).into_bytes(), Job::introduction(&it)?])));
        let own = encode(own.as_deref());
        let all = gather(&own)?;
        let place = |rank| place(rank, all.len());
        let address = |rank: usize| {
            let value = decode(&all[rank]).map_err(|it| it.context(format_args!("rank {rank}")))?;
            match unpack_exactly(value)? {
                [theirs, address] if theirs == place(rank).as_bytes() => Ok(address),
                [theirs, _] => {
                    let theirs = ucs::printable(theirs);
                    Err(error!(InvalidUsage, "{} says that it is {theirs}", place(rank)))
                }
            }
        };
        let addresses = (0..all.len()).map(address).collect::<Result<Vec<_>>>()?;
        check_place(rank, size)?;
        let group = Self::of(Job::new(&worker?, rank, &addresses)?.whole());
        // The caller's means may work where UCR's transports do not.
        group.0.steps.agree("the forming of the group", Ok(Vec::new())).map(|_| group)
    }

    fn of(team: Team) -> Self {
        let context = team.job().worker().context().clone();
        let (steps, directory) =
            (Steps::new(team, context.settings().group_timeout), Directory::default());
        Self(Arc::new(Shared { steps, directory, context, making: Mutex::default() }))
    }

    /// Collectively divides it into a group for each `color`, whose ranks are in the order of their
    /// `key`s, and then of their ranks here.
    pub fn split(&self, color: u32, key: u32) -> Result<Self> {
        /// A group's id is its first rank's number in the job, and that rank's count of splits.
        static SPLITS: AtomicU32 = AtomicU32::new(0);
        const RANKS: u32 = Group::MAX_SIZE as u32;

        let (team, count) = (self.team(), SPLITS.fetch_add(1, Relaxed));
        let all = self
            .0
            .steps
            .agree("a split", Ok([color, key, count].map(u32::to_le_bytes).concat()))?;
        let mut members = Vec::new();
        for (rank, value) in all.iter().enumerate() {
            let words: [[u8; 4]; 3] = value.as_chunks().0.try_into().map_err(|_| garbled())?;
            let [theirs, key, count] = words.map(u32::from_le_bytes);
            (theirs == color).then(|| members.push((key, rank, count)));
        }
        members.sort_unstable();
        let (_, first, count) = *members.first().ok_or_else(garbled)?;
        let id = count.wrapping_mul(RANKS) + team.members()[first];
        team.job().team(id, members.iter().map(|it| team.members()[it.1]).collect()).map(Self::of)
    }

    pub(crate) fn team(&self) -> &Team {
        self.0.steps.team()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.team().rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.team().members().len()
    }

    /// The collectives that this rank has completed in it, those of its set-up included.
    pub fn counters(&self) -> Counters {
        self.team().counters()
    }

    /// The context that holds its settings and its windows' registrations.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.0.steps.agree("a barrier", Ok(Vec::new())).map(drop)
    }

    /// Every rank's `value`, in order. All have one length, of at most [`Group::MAX_VALUE`] bytes.
    pub fn all_gather(&self, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        let own = Self::check_value(value.len()).map(|()| value.to_vec());
        self.0.steps.agree(&format!("an all-gather of {} bytes", value.len()), own)
    }

    /// Fails unless [`Group::all_gather`] takes a value of `len` bytes.
    pub fn check_value(len: usize) -> Result<()> {
        let most = Self::MAX_VALUE;
        match len <= most {
            true => Ok(()),
            false => {
                Err(error!(InvalidInput, "an all-gather takes at most {most} bytes, not {len}"))
            }
        }
    }

    /// Takes the place of any collective call on a rank that cannot make it, so that the others
    /// fail with its `reason` instead of waiting. It gives the error that all get, and the group
    /// goes on.
    pub fn refuse(&self, reason: Error) -> Error {
        self.0.steps.agree("a call that it refuses", Err(reason.clone())).err().unwrap_or(reason)
    }

    /// Fails unless `peer` is one of the ranks.
    pub(crate) fn check_peer(&self, peer: usize) -> Result<()> {
        check_place(peer, self.size())
    }
}

/// Every rank's `own` bytes, through an all-gather of blocks of one size. Only an error can be cut
/// short.
fn gather_blocks(
    own: &[u8],
    size: usize,
    all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
) -> Result<Vec<Vec<u8>>> {
    check_place(0, size)?;
    let mut block = pack([&own[..own.len().min(INTRODUCTION - size_of::<u32>())]]);
    block.resize(INTRODUCTION, 0);
    let mut all = vec![0; size * INTRODUCTION];
    all_gather(&block, &mut all)?;
    all.chunks(INTRODUCTION).map(|block| Ok(unpack(block)?[0].to_vec())).collect()
}

/// A negative number from C has wrapped, and is shown as it was given.
fn check_place(rank: usize, size: usize) -> Result<()> {
    if !(1..=Group::MAX_SIZE).contains(&size) {
        return Err(error!(
            InvalidInput,
            "a group has 1 to {} ranks, not {}",
            Group::MAX_SIZE,
            size as isize
        ));
    }
    match rank < size {
        true => Ok(()),
        false => Err(error!(InvalidInput, "a group of {size} has no rank {}", rank as isize)),
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
