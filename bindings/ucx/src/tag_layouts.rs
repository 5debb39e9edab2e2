//! How Open MPI and MPICH pack a message's envelope into a tag, so that `ucr inspect` can show what the program wrote.

use ucp::snapshot::{MpiTag, TagLayout};

use crate::abi::*;

/// What Open MPI gives as `tag_sender_mask`, from 4.0 on.
const OPEN_MPI_SENDER: u64 = 0x8000_00ff_ffff_ffff;

const MPICH: &str = "MPICH";
const MPICH_SOURCE: u64 = 0xffff << 32;

/// The layout of the MPI that makes a context with these parameters, if one does.
pub fn of_caller(params: &Masked<ucp_params_t>) -> Option<TagLayout> {
    if given!(params.tag_sender_mask, UCP_PARAM_FIELD_TAG_SENDER_MASK) == Some(OPEN_MPI_SENDER) {
        return Some(TagLayout { mpi: "Open MPI", read: open_mpi });
    }
    // Another library in an MPICH program has no count of ranks to give.
    let has_size = given!(params.estimated_num_eps, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS).is_some();
    (has_size && crate::mpich::is_loaded()).then_some(TagLayout { mpi: MPICH, read: mpich })
}

pub fn apply(layout: TagLayout, worker: &ucp::Worker) {
    worker.set_tag_layout(layout);
    // MPICH reports a receive from any source as cancelled without asking whether it was, and its message would be lost.
    if layout.mpi == MPICH {
        worker.enter().leave_wildcards_to_owner(MPICH_SOURCE);
    }
}

/// The field of `width` bits at `shift`, unless the mask leaves it open.
fn field((tag, mask): (u64, u64), shift: u32, width: u32) -> Option<u32> {
    (mask >> shift & 1 != 0).then_some((tag >> shift & ((1 << width) - 1)) as u32)
}

/// From the top: 24 bits of tag, 20 of source and 20 of communicator. Its own messages have negative tags.
fn open_mpi(bits: u64, mask: u64) -> MpiTag {
    let tag = field((bits, mask), 40, 24).map(|tag| (tag << 8) as i32 >> 8);
    let collective = tag.filter(|&tag| tag < 0).map(|tag| match -tag {
        10 | 11 => "all-gather",
        12 => "all-reduce",
        13..=15 => "all-to-all",
        16 => "barrier",
        17 => "broadcast",
        18 | 24 => "scan",
        19 | 20 => "gather",
        21 => "reduce",
        22 | 23 => "reduce-scatter",
        25 | 26 => "scatter",
        _ => "collective",
    });
    MpiTag {
        communicator: field((bits, !0), 0, 20).unwrap_or(0),
        source: field((bits, mask), 20, 20),
        tag,
        collective: collective.map(Into::into),
    }
}

/// From the top: 16 bits of context, 16 of source, and 32 of which the tag has the lower 29. A context's lowest bit
/// marks a collective's messages, and the next three a part of the communicator that MPICH has made for itself.
fn mpich(bits: u64, mask: u64) -> MpiTag {
    /// Such a part numbers its ranks anew, so it must not be taken for the whole.
    const PART: u32 = 1 << 12;
    let (context, tag) = ((bits >> 48) as u32, field((bits, mask), 0, 29));
    let collective = (context & 1 != 0).then_some(match tag.unwrap_or(0) {
        1 => "barrier",
        2 => "broadcast",
        3 | 4 => "gather",
        5 | 6 => "scatter",
        7 | 8 => "all-gather",
        9 | 10 | 25 => "all-to-all",
        11 => "reduce",
        14 => "all-reduce",
        17 | 28 => "reduce-scatter",
        20 | 24 => "scan",
        _ => "collective",
    });
    MpiTag {
        communicator: (context >> 4) + (context >> 1 & 7) * PART,
        source: field((bits, mask), 32, 16),
        tag: tag.map(|tag| tag as i32),
        collective: collective.map(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(tag: MpiTag) -> (u32, Option<u32>, Option<i32>, Option<String>) {
        (tag.communicator, tag.source, tag.tag, tag.collective)
    }

    #[test]
    fn wildcards_and_collectives_are_read_from_both_layouts() {
        let (tag, barrier) = (12 << 40 | 5 << 20 | 3, Some("barrier".into()));
        assert_eq!(parts(open_mpi(tag, !0)), (3, Some(5), Some(12), None));
        assert_eq!(parts(open_mpi(tag, OPEN_MPI_SENDER)), (3, Some(5), None, None));
        assert_eq!(parts(open_mpi(tag, 0xffff_ff00_000f_ffff)), (3, None, Some(12), None));
        assert_eq!(
            parts(open_mpi((-16i64 << 40) as u64, !0)),
            (0, Some(0), Some(-16), barrier.clone())
        );

        let tag = 3 << 52 | 5 << 32 | 12;
        assert_eq!(parts(mpich(tag, !(3 << 29))), (3, Some(5), Some(12), None));
        assert_eq!(parts(mpich(tag, 0xffff << 48)), (3, None, None, None));
        assert_eq!(parts(mpich(1 << 48 | 1, !0)), (0, Some(0), Some(1), barrier));
    }
}
