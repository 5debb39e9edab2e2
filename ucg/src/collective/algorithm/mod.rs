//! The algorithms. Each is a function that adds one rank's steps to a [`Schedule`].
//!
//! Any of them may be given an output that is the same memory as the input which it replaces.

mod bruck;
mod butterfly;
mod cost;
mod direct;
mod flat;
mod hosts;
mod level;
mod ring;
mod shared;
mod topology;
mod tree;

pub use self::cost::{Algorithm, Medium, Problem};
pub use self::flat::Choose;
use self::flat::Flat;
use self::hosts::Hosts;
use self::level::Level;
pub use self::topology::Topology;
use super::call::Kind;
use super::schedule::{Region, Schedule, Step};
use super::shape::{Form, Shape};

/// This rank's schedule. The ranks of its host are joined by `local`. If it `is_summed`, they
/// have combined their inputs already, and the result is their [leader](Topology::leader)'s input.
pub fn plan(
    shape: &Shape,
    topology: &Topology,
    local: Medium,
    is_summed: bool,
    choose: Choose,
) -> Schedule {
    let Form { kind, root, unit, is_average, is_uneven, overwrites } = shape.form();
    let (inputs, outputs, mut steps) = (shape.inputs(), shape.outputs(), Schedule::default());
    let [input, output] =
        [&inputs, &outputs].map(|it| it.first().copied().unwrap_or(Region::EMPTY));
    let (peers, me, schedule) = (topology.peers(), topology.rank(), &mut steps);
    let data = if me == root { input } else { output };
    let hosts = topology.hosts().len();
    if kind.has_windows() && (2..peers.len()).contains(&hosts) {
        let hosts = Hosts::new(topology, root, local, unit, is_summed, choose);
        match kind {
            Kind::Broadcast => hosts.broadcast(schedule, data),
            Kind::Reduce => hosts.reduce(schedule, input, output),
            Kind::ReduceScatter => hosts.reduce_scatter(schedule, &inputs, output),
            Kind::AllGather => hosts.all_gather(schedule, input, &outputs),
            _ => hosts.all_reduce(schedule, input, output),
        }
    } else {
        let medium = if hosts == 1 { local } else { Medium::Network };
        let flat = Flat { level: Level { peers, me, medium, unit }, choose };
        match kind {
            Kind::Barrier => flat.barrier(schedule),
            Kind::Broadcast => flat.broadcast(schedule, root, data),
            Kind::Reduce => flat.reduce(schedule, root, input, output),
            Kind::AllReduce => flat.all_reduce(schedule, input, output),
            Kind::ReduceScatter => flat.reduce_scatter(schedule, &inputs, output),
            Kind::Gather => flat.gather(schedule, root, is_uneven, input, &outputs),
            Kind::Scatter => flat.scatter(schedule, root, is_uneven, &inputs, output),
            Kind::AllGather => flat.all_gather(schedule, input, &outputs),
            Kind::AllToAll => {
                flat.all_to_all(schedule, is_uneven, (!overwrites).then_some(&inputs), &outputs)
            }
        }
    }
    if is_average && output.len > 0 {
        schedule.push(Step::Divide(output, peers.len() as u32));
    }
    steps
}
