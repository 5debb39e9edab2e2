//! Which ranks reach each other by load and store, and mapping their windows.
//!
//! It is always mutual: a pair counts as mapped only if each has mapped the other.

use ucp::{Endpoint, RemoteKey};
use ucr_cuda::Gpu;
use ucs::{Result, error, log};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Group;
use crate::packing::garbled;
use crate::polling::spin;

/// Where a rank's windows of one kind are.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Site {
    kernel: u64,
    process: u32,
    /// Zeros for host memory.
    gpu: [u8; 16],
    is_open: u8,
}

impl Site {
    pub fn here(group: &Group, gpu: Option<&Gpu>) -> Result<Self> {
        let context = group.context();
        let has_ipc = context.transports().iter().any(|it| it.attributes().name == "cuda_ipc");
        Ok(Self {
            kernel: ucs::os::host::kernel_id()?,
            process: std::process::id(),
            gpu: gpu.map(Gpu::uuid).unwrap_or_default(),
            is_open: (context.settings().window_mapping && (gpu.is_none() || has_ipc)).into(),
        })
    }

    /// Whether its memory may be mapped, and it may map others'.
    pub fn is_open(&self) -> bool {
        self.is_open != 0
    }
}

/// What the first window of a kind has shown.
pub struct Reach {
    /// The ranks that this one maps, itself included.
    pub mapped: Vec<bool>,
    /// Two ranks that do not map each other, if there are any.
    pub gap: Option<(usize, usize)>,
    /// Whether there are none, and atomics work between all GPUs too.
    pub has_atomics: bool,
    /// Whether all that this rank maps are on its GPU and in its process.
    pub is_near: bool,
}

/// A peer's memory in this process.
pub struct Mapped {
    pub address: u64,
    pub backing: Box<dyn Send + Sync>,
}

/// Maps each peer's memory that can be. It is an error if one was mapped before and now cannot be.
pub fn map_peers(
    group: &Group,
    gpu: Option<&Gpu>,
    sites: &[Site],
    keys: &[RemoteKey],
    known: Option<&Reach>,
) -> Result<Vec<Option<Mapped>>> {
    let (rank, here) = (group.rank(), sites[group.rank()]);
    let attempt = |peer: usize| {
        let is_local = here.is_open() && sites[peer].is_open() && sites[peer].kernel == here.kernel;
        if peer == rank || !known.map_or(is_local, |reach| reach.mapped[peer]) {
            return Ok(None);
        }
        match map(group.team().endpoint(peer)?, &keys[peer], gpu) {
            Ok(mapped) => Ok(Some(mapped)),
            Err(error) if known.is_some() => {
                Err(error.context(format_args!("cannot map rank {peer}'s memory")))
            }
            Err(error) => {
                log!(Info, "rank {rank} reaches the windows of rank {peer} by messages: {error}");
                Ok(None)
            }
        }
    };
    (0..keys.len()).map(attempt).collect()
}

fn map(peer: &Endpoint, key: &RemoteKey, gpu: Option<&Gpu>) -> Result<Mapped> {
    let (mut request, timeout) =
        (peer.map(key).start(), peer.worker().context().settings().group_timeout);
    if !spin(peer.worker(), timeout, || request.is_done()) {
        return Err(error!(TimedOut, "it did not answer within {timeout:?}"));
    }
    request.wait()?;
    let refused = || {
        error!(
            Unsupported,
            "its descriptor did not come; that takes the shm transport and a free descriptor"
        )
    };
    let Some(gpu) = gpu else {
        let address = key.mapping().ok_or_else(refused)?.address as u64;
        return Ok(Mapped { address, backing: Box::new(()) });
    };
    let memory = gpu.import(&key.take_descriptor().ok_or_else(refused)?, key.len())?;
    Ok(Mapped { address: memory.span().address as u64, backing: Box::new(memory) })
}

/// What a rank tells the others: whether it has atomics with all of them, then a bit for each that it maps.
pub fn account(
    rank: usize,
    gpu: Option<&Gpu>,
    sites: &[Site],
    mapped: &[Option<Mapped>],
) -> Vec<u8> {
    let mut bytes = vec![0; 1 + mapped.len().div_ceil(8)];
    bytes[0] =
        gpu.is_none_or(|gpu| sites.iter().all(|site| gpu.shares_atomics_with(site.gpu))).into();
    for peer in (0..mapped.len()).filter(|&peer| peer == rank || mapped[peer].is_some()) {
        bytes[1 + peer / 8] |= 1 << (peer % 8);
    }
    bytes
}

impl Reach {
    /// Puts every rank's [`account`] together.
    pub fn new(rank: usize, sites: &[Site], accounts: &[Vec<u8>]) -> Result<Self> {
        let size = sites.len();
        if accounts.iter().any(|account| account.len() != 1 + size.div_ceil(8)) {
            return Err(garbled());
        }
        let maps = |from: usize, to: usize| accounts[from][1 + to / 8] >> (to % 8) & 1 != 0;
        let mut pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        let gap = pairs.find(|&(from, to)| !maps(from, to));
        let mapped: Vec<_> = (0..size).map(|peer| maps(rank, peer) && maps(peer, rank)).collect();
        let is_near = |peer: usize| sites[peer].as_bytes() == sites[rank].as_bytes();
        Ok(Self {
            is_near: (0..size).filter(|&peer| mapped[peer]).all(is_near),
            has_atomics: gap.is_none() && accounts.iter().all(|account| account[0] != 0),
            mapped,
            gap,
        })
    }
}
