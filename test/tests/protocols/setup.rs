//! The axes of the suite: transport, forced protocol, and the kind of memory at each end.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ucp::MemoryKind::{self, Cuda, CudaManaged, Host};
use ucp::Worker;

/// How a case varies beside the transport, and what narrows it.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// It runs with each protocol forced in turn.
    Protocols,
    /// It runs with device memory at either end and at both.
    Memory,
    /// It needs a peer that is another worker.
    Others,
    /// It needs a transport that finds its peers by address.
    Addressed,
    /// It chooses its transports itself, and runs once.
    Once,
    /// It has trials only with `UCR_TEST_FULL=1`.
    Full,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Myself,
    SharedMemory,
    SharedMemoryAlone,
    Tcp,
    Rdma,
    Wire,
}

impl Transport {
    const ALL: [Self; 6] = [
        Self::Myself,
        Self::SharedMemory,
        Self::SharedMemoryAlone,
        Self::Tcp,
        Self::Rdma,
        Self::Wire,
    ];

    /// Its name here, the `UCX_TLS` that selects it, and the name of its channel.
    pub fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Myself => ("self", "all", "self"),
            Self::SharedMemory => ("shm_cma", "^tcp", "shm"),
            Self::SharedMemoryAlone => ("shm_alone", "^tcp,cma,cuda_ipc", "shm"),
            Self::Tcp => ("tcp", "tcp", "tcp"),
            Self::Rdma => ("rdma", "rc", "rc_verbs"),
            Self::Wire => ("wire", "self", "memory"),
        }
    }
}

/// Soft-RoCE devices of contrib/with-softroce. Workers take them in turn, so a pair has a cable
/// between its ends.
const RDMA_PORTS: [&str; 2] = ["lo,rxe0:1", "lo,rxe1:1"];

/// A name, and the setting that forces a protocol.
type Forcing = (&'static str, (&'static str, &'static str));

const FORCINGS: [Forcing; 6] = [
    ("inline", ("UCR_PROTOCOLS", "inline")),
    ("eager", ("UCR_PROTOCOLS", "eager")),
    ("rendezvous", ("UCR_PROTOCOLS", "rendezvous")),
    ("pipelined", ("UCR_PROTOCOLS", "pipelined,staged")),
    ("threshold_100", ("UCX_RNDV_THRESH", "100")),
    ("threshold_inf", ("UCX_RNDV_THRESH", "inf")),
];

const DEVICE_KINDS: [[MemoryKind; 2]; 6] = [
    [Cuda, Cuda],
    [Host, Cuda],
    [Cuda, Host],
    [CudaManaged, Cuda],
    [Host, CudaManaged],
    [CudaManaged, Host],
];

/// One point on all the axes.
#[derive(Clone, Copy)]
pub struct Setup {
    pub transport: Transport,
    pub forcing: Option<Forcing>,
    /// The memory at the near end and at the far end.
    pub kinds: [MemoryKind; 2],
    once: bool,
}

impl Setup {
    pub fn all(axes: &[Axis]) -> Vec<Self> {
        let has = |axis| axes.contains(&axis);
        let fits = |transport: &Transport| match transport {
            _ if has(Axis::Full) && !ucr_test::is_full() => false,
            Transport::SharedMemory => true,
            _ if has(Axis::Once) => false,
            Transport::Myself => !has(Axis::Others),
            Transport::Rdma => ucr_test::soft_roce_devices() >= RDMA_PORTS.len(),
            Transport::Wire => !has(Axis::Addressed),
            _ => true,
        };
        let mut setups = Vec::new();
        for transport in Transport::ALL.into_iter().filter(fits) {
            let plain = Self { transport, forcing: None, kinds: [Host; 2], once: has(Axis::Once) };
            setups.push(plain);
            if has(Axis::Protocols) {
                setups.extend(FORCINGS.map(|forcing| Self { forcing: Some(forcing), ..plain }));
            }
            if has(Axis::Memory) {
                setups.extend(DEVICE_KINDS.map(|kinds| Self { kinds, ..plain }));
            }
            if has(Axis::Memory) && has(Axis::Protocols) {
                // Device memory has two ways to go, and takes the other one by itself where it can.
                setups.push(Self { kinds: [Cuda; 2], forcing: Some(FORCINGS[3]), ..plain });
            }
        }
        setups
    }

    /// Why this host has no GPU for it, if it needs one.
    pub fn missing_device(&self) -> Option<String> {
        static NO_DEVICE: OnceLock<Option<String>> = OnceLock::new();
        let no_device = || {
            let worker = ucr_test::worker(&[]);
            let context = worker.context();
            let unusable = context.unusable_transports().iter().find(|it| it.0 == "cuda_copy");
            let refusal = || context.device().and_then(|device| device.allocate(Cuda, 1)).err();
            unusable.map(|(_, reason)| reason.clone()).or_else(refusal).map(|it| it.to_string())
        };
        self.has_device().then(|| NO_DEVICE.get_or_init(no_device).clone())?
    }

    pub fn has_device(&self) -> bool {
        self.kinds != [Host; 2]
    }

    /// A length that is more than its ring, its socket or its queues hold.
    pub fn beyond_the_channel(&self) -> usize {
        if self.transport == Transport::Tcp { 12 << 20 } else { 3 << 20 }
    }

    pub fn over(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// A worker with these settings, and then `more`.
    pub fn worker(&self, more: &[(&str, &str)]) -> Worker {
        // Further settings for RDMA, as in `UCR_IB_BUSY=8k,UCR_IB_IDLE=0`.
        let for_rdma = std::env::var("UCR_TEST_RDMA").unwrap_or_default();
        let mut settings = vec![("UCX_TLS", self.transport.names().1)];
        if self.transport == Transport::Rdma {
            static TURN: AtomicUsize = AtomicUsize::new(0);
            // Pinning the usual number would take most of an emulated trial's time.
            settings.push(("UCR_IB_RECEIVE_BUFFERS", "64"));
            settings.push(("UCX_NET_DEVICES", RDMA_PORTS[TURN.fetch_add(1, Relaxed) % 2]));
            settings.extend(for_rdma.split(',').filter_map(|it| it.split_once('=')));
        }
        settings.extend(self.forcing.map(|(_, setting)| setting));
        // A wire has nothing to sleep on, and without a second thread its runs repeat exactly.
        settings.extend((self.transport == Transport::Wire).then_some(("UCR_SERVICE_THREAD", "n")));
        ucr_test::worker(&[&settings, more].concat())
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.once { "once" } else { self.transport.names().0 })?;
        self.forcing.map_or(Ok(()), |(name, _)| write!(f, "::{name}"))?;
        let [from, to] = self.kinds.map(|kind| ["host", "cuda", "managed"][kind as usize]);
        if self.has_device() { write!(f, "::gpu_{from}_{to}") } else { Ok(()) }
    }
}
