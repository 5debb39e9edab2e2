//! A context: the settings, transports and registrations that its workers share, and their service
//! thread.

use std::sync::{Arc, Mutex};

use ucs::os::{self, host};
use ucs::{Error, Result, Settings, error, log};
use uct::{Capabilities, Device, Reach, Stream, Transport};

use crate::data::Gate;
use crate::lanes::{Unusable, open_transports};
use crate::proto::report::Report;
use crate::proto::select::Paths;
use crate::raw::Core;
use crate::rma::Regions;
use crate::service::Service;
use crate::{interfaces, registry};

/// What workers need of their context. It does not keep the service thread alive.
pub struct Shared {
    pub settings: Settings,
    pub transports: Vec<Arc<dyn Transport>>,
    pub device: Option<Arc<dyn Device>>,
    /// The addresses to listen on, the preferred first.
    pub interfaces: Vec<host::Interface>,
    pub kernel: u64,
    pub process: u64,
    pub paths: Mutex<Vec<Arc<Paths>>>,
    pub report: Report,
    pub regions: Regions,
    unusable: Unusable,
    forks: u32,
}

/// The library's state for one user in a process. Clones share it, and it lives as long as any of its
/// workers and registrations.
#[derive(Clone)]
pub struct Context {
    shared: Arc<Shared>,
    pub(crate) service: Arc<Service>,
}

impl Shared {
    /// Fails in a forked child.
    #[inline]
    pub fn check_fork(&self) -> Result<()> {
        match self.forks == os::fork_generation() {
            true => Ok(()),
            false => Err(error!(
                InvalidInput,
                "this handle was inherited through fork; a child must make a context of its own"
            )),
        }
    }
}

impl Context {
    /// A context with the settings in the process's environment.
    pub fn new() -> Result<Self> {
        Self::with_settings(Settings::from_environment()?)
    }

    /// A context with these settings.
    pub fn with_settings(settings: Settings) -> Result<Self> {
        // SAFETY: there is no transport to vouch for.
        unsafe { Self::with_transports(settings, Vec::new()) }
    }

    /// A context that has the application's `own` transports beside the built-in ones.
    ///
    /// # Safety
    /// They keep the contract in [`uct`], on which the safety of every buffer rests.
    pub unsafe fn with_transports(
        settings: Settings,
        own: Vec<Arc<dyn Transport>>,
    ) -> Result<Self> {
        let settings = settings.limited();
        settings.apply_to_log();
        let (transports, unusable) = open_transports(&settings, own)?;
        let attributes = || transports.iter().map(|transport| transport.attributes());
        let on_network = attributes().any(|it| {
            it.reach == Reach::Network && it.capabilities.contains(Capabilities::CHANNEL)
        });
        let names: Vec<_> = attributes().map(|attributes| attributes.name).collect();
        log!(Info, "running on UCR {} with {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        let shared = Shared {
            device: transports.iter().find_map(|transport| transport.device()),
            interfaces: match on_network {
                true => interfaces::select(
                    host::interfaces()?,
                    &settings.net_devices,
                    registry::is_adapter,
                ),
                false => Vec::new(),
            },
            kernel: host::kernel_id()?,
            process: os::process_id()?,
            paths: Mutex::default(),
            report: Report::default(),
            regions: Regions::default(),
            forks: os::fork_generation(),
            settings,
            transports,
            unusable,
        };
        Ok(Self {
            service: Arc::new(Service::start(shared.settings.service_thread)?),
            shared: Arc::new(shared),
        })
    }

    /// Its settings.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The transports in use.
    pub fn transports(&self) -> &[Arc<dyn Transport>] {
        &self.shared.transports
    }

    /// The other transports, each with the reason why it is not in use.
    pub fn unusable_transports(&self) -> &[(&'static str, Error)] {
        &self.shared.unusable
    }

    /// The network addresses on which its workers listen.
    pub fn interfaces(&self) -> &[host::Interface] {
        &self.shared.interfaces
    }

    /// The protocols that would be chosen for a peer at `reach` with the same transports, if there is a
    /// path to one.
    pub fn paths(&self, reach: Reach) -> Option<Arc<Paths>> {
        self.shared.likely_paths(reach)
    }

    /// The GPU support, or why there is none.
    pub fn device(&self) -> Result<&Arc<dyn Device>> {
        self.shared
            .device
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "no GPU transport is in use; `ucr info` says why"))
    }

    /// Puts a [`Gate`] into a CUDA stream. A stream that is being captured is refused.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`.
    pub unsafe fn gate(&self, stream: Stream) -> Result<Gate> {
        // SAFETY: passed on to the caller.
        unsafe { self.device()?.gate(stream) }.map(Gate::new)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub(crate) fn workers(&self) -> Vec<Arc<Core>> {
        self.service.workers()
    }

    /// Whether this is a forked child's copy, whose connections and memory are still the parent's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.shared.check_fork().is_err()
    }
}
