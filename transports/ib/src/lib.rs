//! The InfiniBand and RoCE transport, on reliable-connected queue pairs and, for quiet peers, on datagrams.
//!
//! Its channel sends frames through registered buffers, and its mover reads and writes the
//! application's own. Each has its own queue pairs, so a long transfer never holds up a short
//! message. Without the `verbs` feature the crate only explains its absence.

#[cfg(feature = "verbs")]
mod backoff;
#[cfg(feature = "verbs")]
mod buffers;
#[cfg(feature = "verbs")]
mod cache;
#[cfg(feature = "verbs")]
mod channel;
#[cfg(feature = "verbs")]
mod counters;
#[cfg(feature = "verbs")]
mod datagram;
#[cfg(feature = "verbs")]
mod fabric;
#[cfg(feature = "verbs")]
mod interface;
#[cfg(feature = "verbs")]
mod mover;
#[cfg(any(test, feature = "verbs"))]
mod nearness;
#[cfg(any(test, feature = "verbs"))]
mod network;
#[cfg(feature = "verbs")]
mod queues;
#[cfg(feature = "verbs")]
mod read_back;
#[cfg(any(test, feature = "verbs"))]
mod retransmission;
#[cfg(any(test, feature = "verbs"))]
mod routes;
#[cfg(feature = "verbs")]
mod transport;
#[cfg(feature = "verbs")]
mod verbs;
#[cfg(feature = "verbs")]
mod windows;

use std::path::Path;
use std::sync::{Arc, Once};

use ucs::{ErrorKind, Result, Settings, error, log};
use uct::{Device, Transport};

const NAME: &str = "rc_verbs";

/// UCX's transports for these adapters, which this one stands in for, and its names for sets of them.
const ALIASES: &[&str] = &[
    "ib", "rc", "rc_v", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "ud", "ud_v", "ud_verbs",
    "ud_x", "ud_mlx5",
];

const DEVICES: &str = "/sys/class/infiniband";

/// Whether `name`, such as `mlx5_0` or `mlx5_0:1`, belongs to one of this host's RDMA devices.
pub fn is_adapter(name: &str) -> bool {
    let device = name.split(':').next().unwrap_or_default();
    let mut devices = Path::new(DEVICES).read_dir().into_iter().flatten().flatten();
    devices.any(|it| it.file_name().eq_ignore_ascii_case(device))
}

/// Opens the ports that `settings` select, or says why none can be used. `sockets` is asked for the
/// transport whose channel runs on a connection's socket, which sets the rails up and is the path of last resort.
/// `gpu` is asked for the device whose memory the adapters may be able to reach.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
pub fn open(
    settings: &Settings,
    sockets: impl FnOnce(&Settings) -> Box<dyn Transport>,
    gpu: impl FnOnce() -> Option<Arc<dyn Device>>,
) -> Result<Arc<dyn Transport>> {
    let names = &settings.transports;
    if !names.selects_transport(NAME, ALIASES) {
        return Err(error!(Unsupported, "UCX_TLS={names} leaves it out"));
    }
    if !Path::new(DEVICES).read_dir().is_ok_and(|mut it| it.next().is_some()) {
        return Err(error!(Unsupported, "this host has no RDMA device"));
    }
    #[cfg(feature = "verbs")]
    let opened = transport::open(settings, sockets, gpu());
    #[cfg(not(feature = "verbs"))]
    let opened: Result<_> = Err(error!(
        Unsupported,
        "this UCR was built without the Cargo feature `ib`; in its source directory run \
         `./configure-env verbs`, then `contrib/install PREFIX`"
    ));
    // Ports that are down or left out are no fault, and any other cause is a slow path by accident.
    if let Some(reason) = opened.as_ref().err().filter(|it| it.kind() != ErrorKind::Unreachable) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| log!(Warn, "this host's RDMA devices are not used: {reason}"));
    }
    opened
}
