//! Connections between real workers and processes: making them, ending them, and their failures.

mod closing;
mod failures;
mod ports;
mod rig;
mod strangers;
mod wire_up;
