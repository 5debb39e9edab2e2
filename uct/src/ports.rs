//! A transport's network ports, for those who choose among them or show them.

use ucs::topology::Location;

/// One port of a network adapter that can be used.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its name in `UCX_NET_DEVICES`.
    pub name: String,
    /// Where its adapter is, if that is on a PCI bus.
    pub location: Option<Location>,
    /// The same for all ports of one chip.
    pub guid: u64,
    /// In Gb/s.
    pub rate: f64,
}
