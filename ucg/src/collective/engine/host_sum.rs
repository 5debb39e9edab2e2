//! The first part of a reduction of GPU buffers between hosts.
//!
//! [Kernels](super::mapped) combine the inputs of each host's ranks on its leader's GPU, so that only
//! their sum is copied down. They combine in the order that the board does. So each host decides for
//! itself, and the others see no difference.

use ucr_cuda::BounceBuffer;

use super::mappable::BOUNCED;
use super::mapped::explain;
use crate::collective::algorithm::Topology;
use crate::collective::call::{Blocks, Call, Kind};

pub struct HostSum {
    /// The kernels' work, among the members of this host.
    pub local: Call,
    /// What is left: the call with the sum as the leader's input, and no input on the others.
    pub rest: Call,
    /// Where the sum is, unless the leader's output has room for it.
    _room: Option<BounceBuffer>,
}

impl HostSum {
    /// One for a reduction that is long enough to gain. `on_device` is for the input and the output.
    pub fn new(call: &Call, on_device: [bool; 2], topology: &Topology) -> Option<Self> {
        let (input, root) = (call.input.joined()?, topology.leader(call.root));
        (call.kind.reduces() && on_device[0] && input.len >= *BOUNCED.start()).then_some(())?;
        let (mut output, mut rest, mut room) = (Blocks::NONE, Blocks::NONE, None);
        if topology.own_member() == root {
            let mut sum = call.output.get(0);
            if call.kind == Kind::ReduceScatter || !on_device[1] {
                BOUNCED.contains(&input.len).then_some(())?;
                sum = room.insert(BounceBuffer::like(input).inspect_err(explain).ok()?).span();
            }
            (output, rest) = (Blocks::one(sum), call.input.laid_in(sum));
        }
        let local = Call::new(Kind::Reduce, Blocks::one(input), output);
        Some(Self {
            local: Call { reduction: call.reduction, root, ..local },
            rest: Call { input: rest, ..call.clone() },
            _room: room,
        })
    }
}
