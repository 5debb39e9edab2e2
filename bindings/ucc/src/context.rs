//! `ucc_context_h`: a job, on a worker of its own.

use ucg::collective::{Blocks, Call, Job, Kind};
use ucp::Worker;
use ucs::{Result, error, log, other_gpus};

use crate::abi::*;
use crate::open_mpi::OpenMpi;
use crate::out_of_band::all_gather;
use crate::status::boundary;

pub struct Context {
    /// Without one, every collective is refused.
    job: Result<Job>,
    address: Vec<u8>,
    /// The caller, if it is that.
    open_mpi: Option<&'static OpenMpi>,
}

impl Context {
    pub fn open_mpi(&self) -> Option<&'static OpenMpi> {
        self.open_mpi
    }

    pub fn job(&self) -> Result<&Job> {
        self.job.as_ref().map_err(Clone::clone)
    }
}

fn prepare() -> Result<(Worker, Vec<u8>)> {
    // An MPI copies such memory to the host for its own reductions, but not for UCC's.
    if other_gpus::has_runtime() {
        return Err(error!(Unsupported, "it may have buffers on an AMD or Intel GPU"));
    }
    let worker = ucp::Context::new()?.worker()?;
    Job::introduction(&worker).map(|introduction| (worker, introduction))
}

/// The job, unless some rank cannot take part. All ranks learn of that alike.
fn join(oob: &ucc_oob_coll_t) -> Result<Result<Job>> {
    let (rank, prepared) = (oob.oob_ep as usize, prepare());
    let mut own = prepared.as_ref().map_or_else(|_| Vec::new(), |it| it.1.clone());
    own.resize(Job::INTRODUCTION, 0);
    let all = all_gather(oob, &own, || ())?;
    let all: Vec<_> = all.chunks(own.len()).collect();
    if let Some(absent) = all.iter().position(|it| it.iter().all(|&byte| byte == 0)) {
        _ = prepared.inspect_err(|why| {
            log!(Warn, "UCR's collectives are off, because of rank {rank}: {why}")
        });
        return Ok(Err(error!(Unsupported, "rank {absent} cannot use UCR's collectives")));
    }
    let job = Job::new(&prepared?.0, rank, &all)?;
    // SAFETY: a barrier has no memory.
    unsafe { job.host().run(&Call::new(Kind::Barrier, Blocks::NONE, Blocks::NONE)) }?;
    Ok(Ok(job))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_create(
    _library: Pointer,
    params: Masked<ucc_context_params_t>,
    _config: Pointer,
    context: Out<Box<Context>>,
) -> Status {
    boundary(|| {
        let oob = given!(params.oob, UCC_CONTEXT_PARAM_FIELD_OOB);
        let oob =
            oob.ok_or_else(|| error!(InvalidInput, "a context needs an out-of-band all-gather"))?;
        let (job, open_mpi) = (join(&oob)?, OpenMpi::around(oob.allgather as usize));
        let address = job.as_ref().map(|it| it.worker().address().to_bytes()).unwrap_or_default();
        context.write(Box::new(Context { job, address, open_mpi }));
        Ok(())
    })
}

/// An MPI calls this in every round of its own progress, so it costs one load while nothing is
/// pending.
#[unsafe(no_mangle)]
extern "C" fn ucc_context_progress(context: &Context) -> Status {
    boundary(|| Ok(_ = context.job.as_ref().map(Job::progress)))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_destroy(context: Box<Context>) -> Status {
    boundary(|| {
        if let Ok(job) = context.job {
            log!(Info, "collectives of rank {}: {}", job.rank(), job.counters());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_get_attr(context: &Context, attr: Masked<ucc_context_attr_t>) -> Status {
    answer!(attr.r#type, UCC_CONTEXT_ATTR_FIELD_TYPE, UCC_CONTEXT_SHARED);
    answer!(attr.sync_type, UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE, UCC_NO_SYNC_COLLECTIVES);
    answer!(attr.ctx_addr, UCC_CONTEXT_ATTR_FIELD_CTX_ADDR, context.address.as_ptr());
    answer!(attr.ctx_addr_len, UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN, context.address.len());
    answer!(attr.global_work_buffer_size, UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE, 0);
    UCC_OK
}
