//! `ucc_team_h`. Making one from a map takes no communication.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::OnceLock;

use ucg::collective::{self, Call, Datatype, Kind};
use ucs::{ErrorKind, Result, error};

use crate::abi::*;
use crate::context::Context;
use crate::open_mpi::OpenMpi;
use crate::out_of_band::all_gather;
use crate::status::boundary;

pub struct Team {
    /// Or the reason for refusing each of its collectives.
    inner: Result<collective::Team>,
    open_mpi: Option<&'static OpenMpi>,
    /// For Open MPI's non-blocking collectives. `MPI_Comm_idup` and `MPIX_Comm_iagree` are made of
    /// those, and their order among the blocking ones differs from rank to rank.
    non_blocking: OnceLock<collective::Team>,
}

impl Team {
    #[inline(always)]
    pub fn get(&self) -> Result<&collective::Team> {
        self.inner.as_ref().map_err(Clone::clone)
    }

    pub fn open_mpi(&self) -> Option<&'static OpenMpi> {
        self.open_mpi
    }

    /// The team for a collective that the caller waits for, or not.
    #[inline(always)]
    pub fn serving(&self, is_blocking: bool) -> Result<&collective::Team> {
        let team = self.get()?;
        match is_blocking || self.open_mpi.is_none() {
            true => Ok(team),
            false => Ok(self.non_blocking.get_or_init(|| team.twin())),
        }
    }

    /// Fails for a call that is left to Open MPI.
    #[inline(always)]
    pub fn check(&self, call: &Call) -> Result<()> {
        let reason = match call.reduction {
            Some(it) if it.datatype() == Datatype::LongDouble => "has two types of 128-bit float",
            // UCC has no scatter, so programs whose ranks mix datatypes in one work on it.
            None if call.kind == Kind::Scatter && !call.is_uneven => "may scatter a derived type",
            _ => return Ok(()),
        };
        self.open_mpi.map_or(Ok(()), |_| Err(error!(Unsupported, "Open MPI {reason}")))
    }
}

/// # Safety
/// The map is the caller's.
unsafe fn read_map(map: ucc_ep_map_t, caller: Option<&OpenMpi>) -> Result<Vec<u32>> {
    type Callback = unsafe extern "C" fn(u64, Pointer) -> u64;
    let (ranks, [first, second]) = (0..map.ep_num as usize, map.strided);
    // SAFETY: the two words are what the map's type says.
    unsafe {
        Ok(match map.r#type {
            UCC_EP_MAP_FULL => ranks.map(|rank| rank as u32).collect(),
            UCC_EP_MAP_STRIDED => {
                ranks.map(|rank| first.wrapping_add(rank.wrapping_mul(second)) as u32).collect()
            }
            UCC_EP_MAP_ARRAY if second == 4 => {
                ranks.map(|rank| *(first as *const u32).add(rank)).collect()
            }
            UCC_EP_MAP_ARRAY if second == 8 => {
                ranks.map(|rank| *(first as *const u64).add(rank) as u32).collect()
            }
            UCC_EP_MAP_CB
                if caller.is_some_and(|it| it.spans_jobs(second as Pointer, ranks.len())) =>
            {
                return Err(error!(Unsupported, "the communicator has processes of another job"));
            }
            UCC_EP_MAP_CB => {
                let callback = std::mem::transmute::<usize, Callback>(first);
                ranks.map(|rank| callback(rank as u64, second as Pointer) as u32).collect()
            }
            other => return Err(error!(InvalidInput, "a team's map has the unknown type {other}")),
        })
    }
}

fn make(context: &Context, params: &Masked<ucc_team_params_t>) -> Result<collective::Team> {
    let job = context.job()?;
    let members = match (
        given!(params.ep_map, UCC_TEAM_PARAM_FIELD_EP_MAP),
        given!(params.oob, UCC_TEAM_PARAM_FIELD_OOB),
    ) {
        // SAFETY: it is the caller's.
        (Some(map), _) => unsafe { read_map(map, context.open_mpi()) }?,
        (None, Some(oob)) => {
            let all = all_gather(&oob, &(job.rank() as u32).to_le_bytes(), || _ = job.progress())?;
            all.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
        }
        (None, None) => {
            return Err(error!(InvalidInput, "a team needs a map or an out-of-band all-gather"));
        }
    };
    // Teams of the same ranks that have no id are told apart by the order of their making.
    let unnamed = || BuildHasherDefault::<DefaultHasher>::new().hash_one(&members);
    job.team(given!(params.id, UCC_TEAM_PARAM_FIELD_ID).unwrap_or_else(unnamed) as u32, members)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_post(
    context: &&Context,
    count: u32,
    params: Masked<ucc_team_params_t>,
    team: Out<Box<Team>>,
) -> Status {
    boundary(|| {
        if count != 1 {
            return Err(error!(InvalidInput, "a team has one context, not {count}"));
        }
        // Open MPI would fail the communicator along with its team.
        match make(context, &params) {
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            inner => {
                let (open_mpi, non_blocking) = (context.open_mpi(), OnceLock::new());
                team.write(Box::new(Team { inner, open_mpi, non_blocking }));
                Ok(())
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_test(_team: &Team) -> Status {
    UCC_OK
}

/// Its pending collectives go on.
#[unsafe(no_mangle)]
extern "C" fn ucc_team_destroy(team: Option<Box<Team>>) -> Status {
    boundary(|| {
        drop(team);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_get_attr(team: &Team, attr: Masked<ucc_team_attr_t>) -> Status {
    boundary(|| {
        if attr.with(!(UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_SIZE)).is_some() {
            return Err(error!(Unsupported, "only a team's size and rank can be asked for"));
        }
        answer!(attr.ep, UCC_TEAM_ATTR_FIELD_EP, team.get()?.rank() as u64);
        answer!(attr.size, UCC_TEAM_ATTR_FIELD_SIZE, team.get()?.members().len() as u32);
        Ok(())
    })
}
