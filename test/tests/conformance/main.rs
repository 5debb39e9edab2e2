//! The transport contract, checked on every transport.
//!
//! A case is written once and states what it needs. Where a transport's own description says that it
//! lacks this, it has no such trial. A new transport is one line in [`subjects`].

mod channel;
mod ending;
mod interface;
mod link;
mod mover;
mod movers;
mod pinnable;
mod sleeping;
mod subject;
mod watch;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use ucr_test::memory::Options;
use ucs::Settings;
use uct::Transport;

use crate::pinnable::Pinnable;
use crate::subject::{Need, Subject};

fn subjects() -> Vec<Subject> {
    vec![
        Subject::new("self", ucr_loopback::Loopback::new()),
        Subject::new("shm", ucr_shm::SharedMemory::default()),
        Subject::new("cma", ucr_shm::CrossMemory::new()),
        Subject::new("tcp", ucr_tcp::Tcp::new(&Settings::default())),
        Subject::new("tcp_ipv6", ucr_tcp::Tcp::new(&Settings::default())).over_ipv6(),
        Subject::memory("memory", Options::default()),
        Subject::memory("memory_calm", Options::CALM),
    ]
}

/// Those that need a GPU, or the reason why there is none.
fn gpu_subjects() -> ucs::Result<Vec<Subject>> {
    let copy = ucr_cuda::CudaCopy::new(&Settings::default())?;
    copy.describe()?;
    let ipc = Subject::new("gpu_ipc", ucr_cuda::CudaIpc::new(&Settings::default())?);
    Ok(vec![ipc.with_device_of(&copy), Subject::new("gpu_copy", copy)])
}

/// Those that need the Soft-RoCE devices of contrib/with-softroce.
fn rdma_subjects() -> ucs::Result<Vec<Subject>> {
    let open = |name, changes: &[(&str, &str)]| {
        let mut settings = Settings::default();
        let changes =
            [&[("UCX_NET_DEVICES", "rxe0:1,rxe1:1"), ("UCX_MAX_RNDV_RAILS", "1")], changes]
                .concat();
        changes.into_iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let gpu: Arc<dyn uct::Device> = Arc::new(Pinnable);
        let mut subject = Subject::shared(
            name,
            ucr_ib::open(&settings, |it| Box::new(ucr_tcp::Tcp::new(it)), || Some(gpu.clone()))?,
        );
        subject.device = Some(gpu);
        Ok::<_, ucs::Error>(subject)
    };
    let other = [
        ("UCX_MAX_RNDV_RAILS", "2"),
        ("UCR_IB_SHARED_RECEIVES", "n"),
        ("UCR_IB_INLINE", "0"),
        ("UCR_IB_RENDEZVOUS_WRITES", "y"),
        ("UCR_IB_QUEUE_PAIRS", "2"),
        ("UCR_IB_SPLIT", "y"),
    ];
    let direct = ("UCX_IB_GPU_DIRECT_RDMA", "y");
    let mut subjects = vec![
        open("rdma", &[("UCR_IB_BUSY", "0")])?.warmed_until("proven_paths", 2),
        open("rdma_other", &other)?,
    ];
    // An end that its case leaves alone does not answer, and the other is to go on with datagrams all the same.
    let quiet = [("UCR_IB_BUSY", "inf"), ("UCX_RC_TIMEOUT", "30s")];
    subjects.push(open("rdma_datagrams", &quiet)?.warmed_until("datagram_paths", 2));
    let moving = open("rdma_moving", &[("UCR_IB_BUSY", "8k"), ("UCR_IB_IDLE", "0")])?;
    subjects.push(moving.warmed_until("datagram_paths", 2).trimmed_midway());
    subjects.push(open("rdma_direct", &[direct])?);
    if ucr_test::is_full() {
        subjects.push(open("rdma_direct_other", &[&other[..], &[direct]].concat())?);
    }
    Ok(subjects)
}

/// One behaviour, and what a transport needs to have it.
struct Case {
    name: &'static str,
    needs: &'static [Need],
    run: fn(&Subject),
}

/// Lists a module's cases, each with its needs.
macro_rules! cases {
    ($($case:ident: $($need:ident),*;)+) => {
        pub const CASES: &[crate::Case] = &[$(crate::Case {
            name: stringify!($case),
            needs: &[$(crate::subject::Need::$need),*],
            run: $case,
        }),+];
    };
}
use cases;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it yields something.
#[track_caller]
fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    ucr_test::within(PATIENCE, what, attempt)
}

fn main() -> ExitCode {
    let modules = [
        subject::CASES,
        channel::CASES,
        sleeping::CASES,
        interface::CASES,
        ending::CASES,
        mover::CASES,
    ];
    let mut trials = Vec::new();
    let mut subjects = subjects();
    match gpu_subjects() {
        Ok(found) => subjects.extend(found),
        Err(why) => trials.push(Trial::ignorable_test("gpu", || Ok(Completion::ignored_with(why)))),
    }
    if ucr_test::soft_roce_devices() >= 2 {
        subjects.extend(rdma_subjects().unwrap());
    }
    for subject in subjects.into_iter().map(Arc::new) {
        let applies = |case: &&Case| case.needs.iter().all(|&need| subject.meets(need));
        for case in modules.into_iter().flatten().filter(applies) {
            let subject = subject.clone();
            trials.push(Trial::ignorable_test(
                format!("{}::{}", subject.name, case.name),
                move || {
                    if let Some(reason) = subject.missing_network() {
                        return Ok(Completion::ignored_with(reason));
                    }
                    (case.run)(&subject);
                    Ok(Completion::Completed)
                },
            ));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
