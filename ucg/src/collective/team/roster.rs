//! Who is in a job: each rank's address and host, and the endpoint to it, made on first use.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use ucp::{Address, Endpoint, Worker};
use ucs::{Error, Result, error, lock};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::liveness::Liveness;
use crate::collective::schedule::Peer;
use crate::packing::garbled;

/// What a rank tells the others, in front of its address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Locality {
    /// The same for ranks that can share memory.
    host: [u64; 2],
    /// The cores that it may run on, modulo 512.
    cores: [u64; 8],
}

/// The most bytes in an [`introduction`].
pub const INTRODUCTION: usize = size_of::<Locality>() + Address::MAX_LEN;

pub fn introduction(worker: &Worker) -> Result<Vec<u8>> {
    let has_shm = worker.context().transports().iter().any(|it| it.attributes().name == "shm");
    let host = match has_shm {
        true => [ucs::os::host::kernel_id()?, ucs::os::host::network_id()?],
        false => [worker.address().id(), 0],
    };
    let (allowed, mut cores) = (sched_getaffinity(Pid::from_raw(0)), [0; 8]);
    for core in
        (0..CpuSet::count()).filter(|&core| allowed.and_then(|it| it.is_set(core)) != Ok(false))
    {
        cores[core / 64 % 8] |= 1 << (core % 64);
    }
    Ok([Locality { host, cores }.as_bytes(), &worker.address().to_bytes()].concat())
}

struct Entry {
    address: Address,
    /// The first rank on its host.
    host: Peer,
    endpoint: OnceLock<Result<Endpoint>>,
    liveness: Mutex<Liveness>,
}

pub struct Roster {
    worker: Worker,
    me: Peer,
    ranks: Vec<Entry>,
    neighbours: Vec<Peer>,
    cores: usize,
}

impl Roster {
    pub fn new(worker: &Worker, me: usize, introductions: &[&[u8]]) -> Result<Self> {
        let (mut firsts, mut ranks, mut cores) = (HashMap::new(), Vec::new(), Vec::new());
        for (rank, bytes) in introductions.iter().enumerate() {
            let (locality, address) = Locality::read_from_prefix(bytes).map_err(|_| garbled())?;
            let (address, host) = (
                Address::from_bytes(address)?,
                *firsts.entry(locality.host).or_insert(rank as Peer),
            );
            ranks.push(Entry {
                address,
                host,
                endpoint: OnceLock::new(),
                liveness: Mutex::default(),
            });
            cores.push(locality.cores);
        }
        let own = ranks.get(me).filter(|it| it.address.id() == worker.address().id());
        let host = own
            .ok_or_else(|| error!(InvalidUsage, "this process is not rank {me} of the job"))?
            .host;
        let neighbours: Vec<_> =
            (0..ranks.len() as Peer).filter(|&it| ranks[it as usize].host == host).collect();
        let word =
            |index: usize| neighbours.iter().fold(0, |all, &it| all | cores[it as usize][index]);
        let cores = (0..8).map(|index| word(index).count_ones() as usize).sum::<usize>().max(1);
        Ok(Self { worker: worker.clone(), me: me as Peer, ranks, neighbours, cores })
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    pub fn me(&self) -> Peer {
        self.me
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// A number that is the same at each rank of the job.
    pub fn job_id(&self) -> u64 {
        self.ranks[0].address.id()
    }

    pub fn host_of(&self, peer: Peer) -> u32 {
        self.ranks[peer as usize].host
    }

    /// The ranks of this host, in order.
    pub fn neighbours(&self) -> &[Peer] {
        &self.neighbours
    }

    /// How many cores they have between them.
    pub fn cores(&self) -> usize {
        self.cores
    }

    /// Whether they take turns on those.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.neighbours.len() > self.cores
    }

    /// One whose failure does not outlast it.
    pub fn temporary_endpoint(&self, peer: Peer) -> Result<Endpoint> {
        self.worker.endpoint(&self.ranks[peer as usize].address)
    }

    pub fn endpoint(&self, peer: Peer) -> Result<&Endpoint> {
        let entry = &self.ranks[peer as usize];
        entry.endpoint.get_or_init(|| self.temporary_endpoint(peer)).as_ref().map_err(Error::clone)
    }

    /// Why `peer` is lost, if it is. The first call connects, so that its death is seen from then
    /// on.
    pub fn failure(&self, peer: Peer) -> Option<Error> {
        lock(&self.ranks[peer as usize].liveness).check(|| self.temporary_endpoint(peer)).err()
    }
}
