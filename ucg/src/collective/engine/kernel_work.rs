//! A collective as the work of GPU kernels.

use ucr_cuda::{Formula, Operation, Reducer, Scalar};
use ucs::{Result, Span};

use crate::collective::arithmetic::{Datatype, Op};
use crate::collective::call::{Blocks, Call, Kind};

/// `None` if no kernel has the call's type and operation.
pub fn formula(call: &Call) -> Option<Formula> {
    let Some(reduction) = call.reduction else { return Some(Formula::COPY) };
    let (scalar, size) = match reduction.datatype() {
        it @ (Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64) => {
            (Scalar::Signed, it.size())
        }
        it @ (Datatype::U8 | Datatype::U16 | Datatype::U32 | Datatype::U64) => {
            (Scalar::Unsigned, it.size())
        }
        it @ (Datatype::F16 | Datatype::F32 | Datatype::F64) => (Scalar::Float, it.size()),
        Datatype::Bf16 => (Scalar::BrainFloat, 2),
        it @ (Datatype::ComplexF32 | Datatype::ComplexF64) if reduction.op() == Op::Sum => {
            (Scalar::Float, it.size() / 2)
        }
        _ => return None,
    };
    let operation = match reduction.op() {
        Op::Sum => Operation::Sum,
        Op::Product => Operation::Product,
        Op::Max => Operation::Max,
        Op::Min => Operation::Min,
        Op::LogicalAnd => Operation::LogicalAnd,
        Op::LogicalOr => Operation::LogicalOr,
        Op::LogicalXor => Operation::LogicalXor,
        Op::BitAnd => Operation::And,
        Op::BitOr => Operation::Or,
        Op::BitXor => Operation::Xor,
        Op::Average => return None,
    };
    Formula::new(scalar, size, operation)
}

/// Has the `reducer` do one of so many equal shares of each block. Each rank's buffers have their
/// blocks one after another.
pub fn add_share(
    reducer: &mut Reducer,
    call: &Call,
    [inputs, outputs]: [&[Span]; 2],
    (share, shares): (usize, usize),
) -> Result<()> {
    const ALIGNMENT: usize = 256;
    let mut add = |len: usize, from: &[Span], skip: usize, to: &[Span], to_skip: usize| {
        let step = len.div_ceil(shares).next_multiple_of(ALIGNMENT);
        let start = len.min(share * step);
        let part = |spans: &[Span], skip: usize| {
            spans.iter().map(|it| it.skip(skip + start)).collect::<Vec<_>>()
        };
        reducer.add(&part(from, skip), &part(to, to_skip), step.min(len - start))
    };
    // Each block's rank, length and offset.
    let each = |blocks: &Blocks| {
        let place = |end: &mut usize, (rank, it): (usize, Span)| {
            Some((rank, it.len, std::mem::replace(end, *end + it.len)))
        };
        blocks.iter().enumerate().scan(0, place).collect::<Vec<_>>().into_iter()
    };
    let (len, root) = (call.longest(), call.root..call.root + 1);
    match call.kind {
        Kind::AllReduce => add(len, inputs, 0, outputs, 0),
        Kind::Reduce => add(len, inputs, 0, &outputs[root], 0),
        Kind::Broadcast => add(
            len,
            &inputs[root.clone()],
            0,
            &[&outputs[..root.start], &outputs[root.end..]].concat(),
            0,
        ),
        Kind::ReduceScatter => each(&call.input)
            .try_for_each(|(rank, len, at)| add(len, inputs, at, &outputs[rank..=rank], 0)),
        _ => each(&call.output)
            .try_for_each(|(rank, len, at)| add(len, &inputs[rank..=rank], 0, outputs, at)),
    }
}
