//! A context: the settings, transports and registrations that its workers share, and their service
//! thread.

mod registration;

use std::sync::Arc;

use ucs::os::host;
use ucs::{Error, MemoryKind, Result, Settings, Span};
use uct::{Device, Reach, Stream, Transport};

pub use self::registration::Registration;
use crate::data::Gate;
use crate::resources::Resources;
use crate::select::Paths;
use crate::worker::Service;

/// The library's state for one user in a process. Clones share it, and it lives as long as any of its
/// workers and registrations.
#[derive(Clone)]
pub struct Context {
    resources: Arc<Resources>,
    service: Arc<Service>,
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
        let resources = Arc::new(Resources::open(settings, own)?);
        Ok(Self { service: Service::start(resources.settings())?.into(), resources })
    }

    /// Its settings.
    pub fn settings(&self) -> &Settings {
        self.resources.settings()
    }

    /// The transports in use.
    pub fn transports(&self) -> &[Arc<dyn Transport>] {
        self.resources.transports()
    }

    /// The other transports, each with the reason why it is not in use.
    pub fn unusable_transports(&self) -> &[(&'static str, Error)] {
        self.resources.unusable()
    }

    /// The network addresses on which its workers listen.
    pub fn interfaces(&self) -> &[host::Interface] {
        self.resources.interfaces()
    }

    /// The protocols that would be chosen for a peer at `reach` with the same transports, if there is a
    /// path to one.
    pub fn paths(&self, reach: Reach) -> Option<Arc<Paths>> {
        self.resources.likely_paths(reach)
    }

    /// The device that has CUDA memory, or why there is none.
    pub fn device(&self) -> Result<&Arc<dyn Device>> {
        self.device_with(MemoryKind::Cuda)
    }

    /// The first device that has `kind` of memory, or why there is none.
    pub fn device_with(&self, kind: MemoryKind) -> Result<&Arc<dyn Device>> {
        self.resources.devices().with(kind)
    }

    /// What kind of memory `span` is. That of a GPU which UCR cannot use is an error.
    #[inline(always)]
    pub fn kind_of(&self, span: Span) -> Result<MemoryKind> {
        self.resources.devices().locate(span).map(|residence| residence.kind)
    }

    /// Puts a [`Gate`] into a CUDA stream. A stream that is being captured is refused.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`.
    pub unsafe fn gate(&self, stream: Stream) -> Result<Gate> {
        // SAFETY: passed on to the caller.
        unsafe { self.device()?.gate(stream) }.map(Gate::new)
    }

    pub(crate) fn resources(&self) -> &Arc<Resources> {
        &self.resources
    }

    pub(crate) fn service(&self) -> &Service {
        &self.service
    }

    /// Whether this is a forked child's copy, whose connections and memory are still the parent's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.resources.check_fork().is_err()
    }
}
