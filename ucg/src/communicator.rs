//! Communicators: a group's channels, barriers and logical endpoints, for its threads or its kernels.
//!
//! Channels and barriers are both *lanes*: a counter for each peer in a window of the communicator's own.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use ucp::{Address, RemoteKey};
use ucr_cuda::Gpu;
use ucs::{Error, ErrorKind, MemoryKind, Result, error, lock};
use zerocopy::FromZeros;

use crate::executor::{Executor, counter_offset, name};
use crate::layout::*;
use crate::packing::{pack, unpack_exactly};
use crate::proxy::{Proxy, Queue};
use crate::reach::Reach;
use crate::{EndpointMode, Group, Window};

/// What a communicator must have: `ucr_requirements_t`. Start from the default, and give every rank the same.
#[derive(Clone, Copy, Debug, FromZeros)]
#[repr(C)]
pub struct Requirements {
    /// The size of this structure.
    pub size: usize,
    /// [`Requirements::VERSION`].
    pub version: u32,
    /// How many channels there are to each peer. The default is 1.
    pub channels: u32,
    /// How many barriers there are. The default is 1.
    pub barriers: u32,
    /// Whether there are logical endpoints. By default they are off.
    pub endpoints: EndpointMode,
    /// The milliseconds after which a wait fails, which ranks may choose differently. The default, 0,
    /// stands for `UCR_GROUP_TIMEOUT`.
    pub timeout_ms: u64,
}

impl Default for Requirements {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            version: Self::VERSION,
            channels: 1,
            barriers: 1,
            ..Self::new_zeroed()
        }
    }
}

impl Requirements {
    /// The version of this structure.
    pub const VERSION: u32 = 1;
    /// The most channels to a peer, and the most barriers.
    pub const MAX_COUNT: u32 = 1024;

    fn check(&self) -> Result<()> {
        let Self { size, version, channels, barriers, .. } = *self;
        if (size, version) != (size_of::<Self>(), Self::VERSION) {
            return Err(error!(
                InvalidUsage,
                "the requirements have size {size} and version {version}, not {} and {}; start from \
                 UCR_REQUIREMENTS_INIT or Requirements::default()",
                size_of::<Self>(),
                Self::VERSION
            ));
        }
        if channels.max(barriers) > Self::MAX_COUNT {
            let most = Self::MAX_COUNT;
            return Err(error!(
                InvalidInput,
                "{channels} channels and {barriers} barriers: each is at most {most}"
            ));
        }
        self.endpoints.name().map(drop)
    }
}

/// One rank's end of a communicator. Any of its threads may use it.
///
/// A transfer that fails or a wait that times out fails the communicator for good. Drop it once this
/// rank's kernels are done with it; what they have put and signalled then still arrives.
pub struct Communicator {
    // Each of these uses the ones after it.
    _proxy: Option<Proxy>,
    pub(crate) executor: Arc<Executor>,
    /// `None` if it is the host's.
    queue: Option<Arc<Queue>>,
    pub(crate) counters: Window,
    pub(crate) requirements: Requirements,
}

impl Group {
    /// Collectively makes a communicator for the ranks' threads. It takes windows of either kind.
    pub fn communicator(&self, requirements: &Requirements) -> Result<Communicator> {
        self.make_communicator(*requirements, MemoryKind::Host)
    }

    /// Collectively makes a communicator for kernels on the calling thread's current GPU. See
    /// [`Communicator::on_device`].
    pub fn device_communicator(&self, requirements: &Requirements) -> Result<Communicator> {
        self.make_communicator(*requirements, MemoryKind::Cuda)
    }

    fn make_communicator(
        &self,
        requirements: Requirements,
        kind: MemoryKind,
    ) -> Result<Communicator> {
        let (_making, steps, context) = (lock(&self.0.making), &self.0.steps, self.context());
        let Requirements { channels, barriers, endpoints, timeout_ms, .. } = requirements;
        let what = format!(
            "the making of a {} communicator with {channels} channels, {barriers} barriers and endpoints {}",
            if kind == MemoryKind::Host { "host" } else { "device" },
            endpoints.name().unwrap_or_default()
        );
        let allowed = requirements.check().and_then(|()| self.check_allowed(kind));
        steps.agree(&what, allowed.map(|()| Vec::new()))?;

        let len = counter_offset((channels + barriers).into(), 0, self.size());
        let counters = self.make_window(len, kind)?;
        let reach = reach_of(&counters);
        if let (EndpointMode::REQUIRED, Some((from, to))) = (endpoints, reach.gap) {
            return Err(error!(
                Unsupported,
                "logical endpoints are required to work by load and store, and rank {from} cannot map rank {to}"
            ));
        }

        // A worker of its own, so that polling it never holds up the group's steps.
        let prepare = || {
            let gpu = (kind == MemoryKind::Cuda).then(Gpu::current).transpose()?;
            let queue = gpu.as_ref().map(|gpu| Queue::new(context, gpu, len)).transpose()?;
            Ok((context.worker()?, gpu, queue.map(Arc::new)))
        };
        let ((worker, gpu, queue), offers) =
            steps.agree_on(&what, prepare(), |(worker, _, queue)| {
                let signalled =
                    queue.as_ref().map_or(counters.memory().registration(), |it| &it.counters);
                pack([worker.address().to_bytes(), signalled.key()])
            })?;

        let start = || {
            let peer = |offer: &Vec<u8>| {
                let [address, key] = unpack_exactly(offer)?;
                Ok((Address::from_bytes(address)?, RemoteKey::from_bytes(key)?))
            };
            let timeout = match timeout_ms {
                0 => context.settings().group_timeout,
                _ => Duration::from_millis(timeout_ms),
            };
            let peers = offers.iter().map(peer).collect::<Result<_>>()?;
            let executor = Arc::new(Executor::new(self, worker, peers, timeout)?);
            let needs_proxy = reach.mapped.contains(&false)
                || (endpoints != EndpointMode::OFF && !reach.has_atomics);
            let served = gpu.as_ref().zip(queue.as_ref()).filter(|_| needs_proxy);
            Ok((
                served.map(|(gpu, queue)| Proxy::start(gpu, queue, &executor)).transpose()?,
                executor,
            ))
        };
        let ((proxy, executor), _) = steps.agree_on(&what, start(), |_| Vec::new())?;
        Ok(Communicator { _proxy: proxy, executor, queue, counters, requirements })
    }
}

pub fn reach_of(window: &Window) -> &Reach {
    window
        .group
        .0
        .directory
        .reach(window.memory().kind())
        .get()
        .expect("making a window settles it")
}

impl Communicator {
    /// What a kernel takes as `ucr::Communicator`. It is valid while this communicator lives.
    pub fn on_device(&self) -> Result<DeviceCommunicator> {
        let group = &self.executor.group;
        let (Some(queue), Some(table)) = (&self.queue, group.0.directory.on_device.get()) else {
            return Err(error!(InvalidUsage, "kernels take only a device communicator"));
        };
        let (reach, Requirements { channels, barriers, endpoints, .. }) =
            (reach_of(&self.counters), self.requirements);
        let flags = [
            (endpoints != EndpointMode::OFF, ENDPOINTS),
            (reach.has_atomics, DIRECT_ADDS),
            (reach.is_near, ONE_GPU),
        ];
        Ok(DeviceCommunicator {
            counters: self.counters.on_device()?,
            directory: table.row(0),
            mailbox: queue.pinned.on_device(),
            timeout_ns: self.executor.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            own_rank: group.rank() as u32,
            channels,
            barriers,
            flags: flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).sum(),
        })
    }

    /// Its first failure, in a kernel or on the host, if it has had one. This does not wait.
    pub fn check(&self) -> Result<()> {
        self.executor.check()?;
        self.queue
            .as_ref()
            .and_then(|queue| self.explain(&queue.mailbox().report))
            .map_or(Ok(()), Err)
    }

    /// What it has sent, for each transport and protocol. Loads and stores are not counted.
    pub fn counters(&self) -> Vec<ucp::Counter> {
        self.executor.worker.counters()
    }

    fn explain(&self, report: &Report) -> Option<Error> {
        let failure = Some(report.failure.load(Acquire)).filter(|&code| code != 0)?;
        let (peer, lane) = (report.peer.load(Relaxed), report.lane.load(Relaxed));
        // On a channel, -1 is a wrong rank and does not stand for all.
        let peer = if lane == NO_LANE { name(peer) } else { format!("rank {}", peer as i64) };
        let what = match report.kind.load(Relaxed) {
            kind @ (WAIT | BARRIER) => self.describe_wait(&peer, lane, kind == BARRIER),
            FLUSH => format!("a flush to {peer}"),
            GET => format!("a get from {peer}"),
            PUT => format!("a put or a signal to {peer}"),
            _ => format!("an add at {peer}"),
        };
        Some(match failure as u32 {
            code if code == result_code(ErrorKind::TimedOut) => {
                error!(TimedOut, "a kernel waited {:?} in vain for {what}", self.executor.timeout)
            }
            code if code == result_code(ErrorKind::Unsupported) => {
                error!(Unsupported, "a kernel used a logical endpoint, and they are off")
            }
            _ => error!(
                InvalidInput,
                "a kernel asked for {what}, with a rank, index, window or range that does not exist, \
                 or with a source and a destination that overlap"
            ),
        })
    }

    pub(crate) fn describe_wait(&self, peer: &str, lane: u64, is_barrier: bool) -> String {
        match is_barrier {
            true => format!("{peer} at barrier {}", lane - u64::from(self.requirements.channels)),
            false => format!("a signal from {peer} on channel {lane}"),
        }
    }

    /// The executor, if this is a communicator for the host.
    pub(crate) fn on_host(&self) -> Result<&Executor> {
        match self.queue {
            None => Ok(&self.executor),
            Some(_) => Err(error!(
                InvalidUsage,
                "a device communicator is for kernels; make another for the host"
            )),
        }
    }

    /// The symmetric offset of `size` bytes in a window of this group.
    pub(crate) fn locate(&self, (window, offset): (&Window, usize), size: usize) -> Result<u64> {
        match Arc::ptr_eq(&window.group.0, &self.executor.group.0) {
            true => window.entry.locate(offset, size),
            false => Err(error!(InvalidInput, "the window belongs to another group or rank")),
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Communicator").field(&self.executor.group).field(&self.requirements).finish()
    }
}
