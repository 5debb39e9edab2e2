//! The built-in transports. No other file of this crate names one.

use std::sync::Arc;

use ucs::{Result, Settings, log, os};
use uct::Transport;

type Opener = fn(&Settings) -> Result<Arc<dyn Transport>>;

/// Each transport's name, and how to open it. The error is the reason why it cannot be used here.
pub const TRANSPORTS: &[(&str, Opener)] = &[
    ("self", |_| Ok(Arc::new(ucr_loopback::Loopback::new()))),
    ("shm", shared_memory),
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

fn shared_memory(settings: &Settings) -> Result<Arc<dyn Transport>> {
    let transport = ucr_shm::SharedMemory::new(settings);
    let uct::Attributes { name, aliases, .. } = transport.attributes();
    os::check_shared_memory().inspect_err(|cause| {
        if settings.transports.selects_transport(name, aliases) {
            log!(Warn, "peers on this host can be reached only over TCP: {cause}");
        }
    })?;
    Ok(Arc::new(transport))
}

#[cfg(feature = "any-cuda")]
mod cuda {
    use super::{Arc, Opener, os};

    pub const COPY: Opener = |settings| Ok(Arc::new(ucr_cuda::CudaCopy::new(settings)?));
    pub const IPC: Opener = |settings| {
        let transport = ucr_cuda::CudaIpc::new(settings)?;
        // Its two ends keep track of their copies in shared memory.
        os::check_shared_memory()?;
        Ok(Arc::new(transport))
    };
}

#[cfg(not(feature = "any-cuda"))]
mod cuda {
    pub const COPY: super::Opener =
        |_| Err(ucs::error!(Unsupported, "this UCR was built without the Cargo feature `cuda`"));
    pub const IPC: super::Opener = COPY;
}

/// The channel whose calls are compiled into a short message's path.
pub type Quickest = ucr_shm::Rings;

/// Whether a name in `UCX_NET_DEVICES` is that of a transport's own hardware, and no network interface.
pub use ucr_ib::is_adapter;
