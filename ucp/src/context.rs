//! A context: the settings, transports and registrations that its workers share, and their service
//! thread.

use std::sync::{Arc, Mutex};

use ucs::os::{self, host};
use ucs::{Error, Result, Settings, error, log};
use uct::{Capabilities, Device, Reach, Stream, Transport};

use crate::data::Gate;
use crate::lanes::{Unusable, open_transports};
use crate::proto::select::Paths;
use crate::raw::Core;
use crate::registry;
use crate::rma::Regions;
use crate::service::Service;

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

/// Loopback, which same-host peers use, and the interfaces that `UCX_NET_DEVICES` selects.
fn interfaces(settings: &Settings) -> Result<Vec<host::Interface>> {
    let (mut interfaces, mut names) = (host::interfaces()?, settings.net_devices.clone());
    // Connections between adapters are set up over any interface.
    let is_interface = |name: &String| interfaces.iter().any(|it| it.name == *name);
    // Beside adapters that are here, a port that is not is their transport's to warn of.
    let has_adapters = names.listed.iter().any(|name| registry::is_adapter(name));
    let is_port =
        |name: &String| registry::is_adapter(name) || (has_adapters && name.contains(':'));
    names.listed.retain(|name| is_interface(name) || !is_port(name));
    names.excluded |= names.listed.is_empty() && !settings.net_devices.listed.is_empty();
    let is_missing = |name: &&String| {
        !interfaces.iter().any(|interface| interface.name.eq_ignore_ascii_case(name))
    };
    if let Some(name) = names.listed.iter().find(is_missing).filter(|_| !names.excluded) {
        log!(Warn, "UCX_NET_DEVICES={names}: no network interface or adapter called {name} is up");
    }
    interfaces
        .retain(|interface| interface.address.is_loopback() || names.allows(&[&interface.name]));
    let place =
        |name: &str| names.listed.iter().position(|listed| listed.eq_ignore_ascii_case(name));
    interfaces.sort_by_key(|interface| {
        (!interface.address.is_loopback(), interface.address.is_ipv6(), place(&interface.name))
    });
    interfaces.dedup_by(|a, b| a.address.is_loopback() && b.address.is_loopback());
    Ok(interfaces)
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
        log::set_level(settings.log_level);
        let (transports, unusable) = open_transports(&settings, own)?;
        let attributes = || transports.iter().map(|transport| transport.attributes());
        let on_network = attributes().any(|it| {
            it.reach == Reach::Network && it.capabilities.contains(Capabilities::CHANNEL)
        });
        let names: Vec<_> = attributes().map(|attributes| attributes.name).collect();
        log!(Info, "running on UCR {} with {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        let shared = Shared {
            device: transports.iter().find_map(|transport| transport.device()),
            interfaces: if on_network { interfaces(&settings)? } else { Vec::new() },
            kernel: host::kernel_id()?,
            process: os::process_id()?,
            paths: Mutex::default(),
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
