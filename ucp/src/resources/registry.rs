//! The built-in transports. No other file of this crate names one.

use std::sync::Arc;

use ucs::{Result, Settings};
use uct::Transport;

type Open = fn(&Settings) -> Result<Arc<dyn Transport>>;

/// Each transport's name, and how to open it. The error is the reason why it cannot be used here.
pub const TRANSPORTS: &[(&str, Open)] = &[
    ("self", |_| Ok(Arc::new(ucr_loopback::Loopback::new()))),
    ("shm", |settings| Ok(Arc::new(ucr_shm::SharedMemory::new(settings)))),
    ("cma", |_| Ok(Arc::new(ucr_shm::CrossMemory::new()))),
    ("tcp", |settings| Ok(Arc::new(ucr_tcp::Tcp::new(settings)))),
    ("rc_verbs", |settings| {
        ucr_ib::open(
            settings,
            |it| Box::new(ucr_tcp::Tcp::new(it)),
            || cuda::COPY(settings).ok()?.device(),
        )
    }),
    ("cuda_copy", cuda::COPY),
    ("cuda_ipc", cuda::IPC),
];

#[cfg(feature = "any-cuda")]
mod cuda {
    use super::{Arc, Open};

    pub const COPY: Open = |settings| Ok(Arc::new(ucr_cuda::CudaCopy::new(settings)?));
    pub const IPC: Open = |settings| Ok(Arc::new(ucr_cuda::CudaIpc::new(settings)?));
}

#[cfg(not(feature = "any-cuda"))]
mod cuda {
    pub const COPY: super::Open =
        |_| Err(ucs::error!(Unsupported, "this UCR was built without the Cargo feature `cuda`"));
    pub const IPC: super::Open = COPY;
}

/// The channel whose calls are compiled into a short message's path.
pub type Quickest = ucr_shm::Rings;

/// Whether a name in `UCX_NET_DEVICES` is that of a transport's own hardware, and no network interface.
pub use ucr_ib::is_adapter;
