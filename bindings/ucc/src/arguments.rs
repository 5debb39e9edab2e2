//! Turning `ucc_coll_args_t` into a call. Only the fields that count on this rank are read.

use std::ffi::c_uint;

use ucg::collective::{Blocks, Call, Datatype, Kind, Op, Reduction, Team};
use ucs::{Result, Span, error};

use crate::abi::*;

#[cold]
fn unknown(what: &str, number: u64) -> ucs::Error {
    error!(Unsupported, "there is no {what} with the number {number:#x}")
}

#[inline(always)]
pub fn datatype(number: u64) -> Result<Datatype> {
    // A predefined type has no low bits.
    let known = Datatype::ALL.get(number.rotate_right(UCC_DATATYPE_SHIFT as u32) as usize);
    known.copied().ok_or_else(|| unknown("predefined datatype", number))
}

#[inline(always)]
pub fn op(number: c_uint) -> Result<Op> {
    match number {
        0..10 => Ok(Op::ALL[number as usize]),
        12 => Ok(Op::Average),
        _ => Err(unknown("operation on a predefined type", number.into())),
    }
}

/// The collective, and whether it is a `v` form.
#[inline(always)]
fn kind(number: c_uint) -> Result<(Kind, bool)> {
    Ok(match number {
        UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT => {
            (Kind::Barrier, false)
        }
        UCC_COLL_TYPE_BCAST => (Kind::Broadcast, false),
        UCC_COLL_TYPE_REDUCE => (Kind::Reduce, false),
        UCC_COLL_TYPE_ALLREDUCE => (Kind::AllReduce, false),
        UCC_COLL_TYPE_REDUCE_SCATTER => (Kind::ReduceScatter, false),
        UCC_COLL_TYPE_REDUCE_SCATTERV => (Kind::ReduceScatter, true),
        UCC_COLL_TYPE_GATHER => (Kind::Gather, false),
        UCC_COLL_TYPE_GATHERV => (Kind::Gather, true),
        UCC_COLL_TYPE_SCATTER => (Kind::Scatter, false),
        UCC_COLL_TYPE_SCATTERV => (Kind::Scatter, true),
        UCC_COLL_TYPE_ALLGATHER => (Kind::AllGather, false),
        UCC_COLL_TYPE_ALLGATHERV => (Kind::AllGather, true),
        UCC_COLL_TYPE_ALLTOALL => (Kind::AllToAll, false),
        UCC_COLL_TYPE_ALLTOALLV => (Kind::AllToAll, true),
        _ => return Err(unknown("collective", number.into())),
    })
}

/// The caller's `src` or `dst`, which is one of two structures.
#[derive(Clone, Copy)]
struct Side {
    info: *const ucc_coll_buffer_info_v_t,
    flags: u64,
    ranks: usize,
}

#[inline(always)]
fn bytes(count: u64, datatype: Datatype) -> Result<usize> {
    #[cold]
    fn too_many(count: u64) -> ucs::Error {
        error!(InvalidInput, "no buffer has {count} elements")
    }
    // No address has more than 57 bits, and no element more than 32 bytes.
    if count >> 57 == 0 { Ok(count as usize * datatype.size()) } else { Err(too_many(count)) }
}

/// The caller has filled in the fields that each function reads.
impl Side {
    #[inline(always)]
    unsafe fn whole(self) -> Result<(Span, Datatype)> {
        let info = self.info.cast::<ucc_coll_buffer_info_t>();
        // SAFETY: see above.
        let (buffer, count, datatype) =
            unsafe { ((*info).buffer, (*info).count, datatype((*info).datatype)?) };
        Ok((Span::new(buffer, bytes(count, datatype)?), datatype))
    }

    /// A block for each rank. Uneven ones follow each other from `packed_at` on, if that is given.
    unsafe fn blocks(
        self,
        is_uneven: bool,
        packed_at: Option<*mut u8>,
    ) -> Result<(Blocks, Datatype)> {
        // SAFETY: see above. Each list has a number for each rank.
        unsafe {
            if !is_uneven {
                let (span, datatype) = self.whole()?;
                return Ok((Blocks::Even(span.take(span.len / self.ranks), self.ranks), datatype));
            }
            // MPI's displacements may be negative.
            let read = |list: Pointer, rank, wide: u64| match self.flags & wide {
                0 => i64::from(*list.cast::<i32>().add(rank)),
                _ => *list.cast::<i64>().add(rank),
            };
            let (datatype, mut next) = (datatype((*self.info).datatype)?, packed_at);
            let block = |rank| {
                let mask = if self.flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT == 0 {
                    u32::MAX.into()
                } else {
                    u64::MAX
                };
                let len = bytes(
                    read((*self.info).counts, rank, UCC_COLL_ARGS_FLAG_COUNT_64BIT) as u64 & mask,
                    datatype,
                )?;
                let address = next.unwrap_or_else(|| {
                    let offset = read(
                        (*self.info).displacements,
                        rank,
                        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT,
                    );
                    (*self.info)
                        .buffer
                        .wrapping_offset((offset as isize).wrapping_mul(datatype.size() as isize))
                });
                next = next.map(|it| it.wrapping_add(len));
                Ok(Span::new(address, len))
            };
            Ok((Blocks::Listed((0..self.ranks).map(block).collect::<Result<_>>()?), datatype))
        }
    }
}

/// The input, the output and the type of the collectives that have a block for each rank.
#[inline(never)]
unsafe fn with_blocks(
    (kind, is_uneven): (Kind, bool),
    rank: usize,
    is_root: bool,
    [src, dst]: [Side; 2],
) -> Result<(Blocks, Blocks, Datatype)> {
    let in_place = src.flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0;
    // SAFETY: UCC's header says which fields each collective has.
    unsafe {
        let one = |side: Side| side.whole().map(|it| Blocks::one(it.0));
        let own = |all: &Blocks, side: Side| {
            if in_place { Ok(Blocks::one(all.get(rank))) } else { one(side) }
        };
        Ok(match kind {
            Kind::Gather if !is_root => (one(src)?, Blocks::NONE, Datatype::U8),
            Kind::Scatter if !is_root => (Blocks::NONE, one(dst)?, Datatype::U8),
            Kind::Scatter => {
                let (all, datatype) = src.blocks(is_uneven, None)?;
                (all.clone(), own(&all, dst)?, datatype)
            }
            Kind::ReduceScatter => {
                let holder = if in_place { dst } else { src };
                let (all, datatype) = if is_uneven { dst } else { holder }
                    .blocks(is_uneven, Some((*holder.info).buffer))?;
                let output = match is_uneven && !in_place {
                    true => Blocks::one(Span::new((*dst.info).buffer, all.get(rank).len)),
                    false => own(&all, dst)?,
                };
                (all, output, datatype)
            }
            _ => {
                let (all, datatype) = dst.blocks(is_uneven, None)?;
                let input = match kind {
                    Kind::AllToAll if in_place => all.clone(),
                    Kind::AllToAll => src.blocks(is_uneven, None)?.0,
                    _ => own(&all, src)?,
                };
                (input, all, datatype)
            }
        })
    }
}

/// Makes `call` the one that `args` describes.
///
/// # Safety
/// `args` is the caller's, with these `flags`.
#[inline(always)]
pub unsafe fn read(
    args: *const ucc_coll_args_t,
    flags: u64,
    team: &Team,
    call: &mut Call,
) -> Result<()> {
    // SAFETY: passed on to the caller. Each arm is compiled for its own collective.
    unsafe {
        match (*args).coll_type {
            number @ UCC_COLL_TYPE_ALLREDUCE => read_as(number, args, flags, team, call),
            number @ UCC_COLL_TYPE_REDUCE => read_as(number, args, flags, team, call),
            number @ UCC_COLL_TYPE_BARRIER => read_as(number, args, flags, team, call),
            number => read_as(number, args, flags, team, call),
        }
    }
}

#[inline(always)]
unsafe fn read_as(
    number: c_uint,
    args: *const ucc_coll_args_t,
    flags: u64,
    team: &Team,
    call: &mut Call,
) -> Result<()> {
    let (rank, ranks) = (team.rank(), team.members().len());
    // SAFETY: UCC's header says which fields each collective has.
    unsafe {
        let (kind, is_uneven) = kind(number)?;
        let root = if kind.has_root() { (*args).root as usize } else { 0 };
        let [src, dst] = [&raw const (*args).src, &raw const (*args).dst].map(|info| Side {
            info,
            flags,
            ranks,
        });
        let mut datatype = Datatype::U8;
        if let Kind::Barrier | Kind::Broadcast | Kind::Reduce | Kind::AllReduce = kind {
            let ([reads, writes], mut input, mut output) =
                (kind.blocks(ranks, rank == root), Span::EMPTY, Span::EMPTY);
            if writes > 0 {
                (output, datatype) = if kind == Kind::Broadcast { src } else { dst }.whole()?;
            }
            if writes > 0 && flags & UCC_COLL_ARGS_FLAG_IN_PLACE != 0 {
                input = output;
            } else if reads > 0 {
                (input, datatype) = src.whole()?;
            }
            call.input = Blocks::Even(input, reads);
            call.output = Blocks::Even(output, writes);
        } else {
            (call.input, call.output, datatype) =
                with_blocks((kind, is_uneven), rank, rank == root, [src, dst])?;
        }
        call.reduction =
            if kind.reduces() { Some(Reduction::new(datatype, op((*args).op)?)?) } else { None };
        (call.kind, call.root, call.is_uneven) = (kind, root, is_uneven);
        Ok(())
    }
}
