//! The settings that shape work requests, each seen in the counters.

use crate::lab::{Lab, ONE_RAIL, WRITES, counter, device_counter, rise};

crate::cases! {
    a_short_message_is_one_inline_send,
    a_long_message_is_read_in_place_and_crosses_the_cable,
    two_rails_share_a_long_message,
    queue_pairs_split_a_message_at_aligned_offsets,
    queue_pairs_take_messages_in_turn,
    the_completion_notice_is_separate_above_the_threshold,
    a_transfer_is_cut_into_pieces_within_the_ports_limit,
}

const PAIRS: [&str; 3] = ["bytes/rxe1:1/0", "bytes/rxe1:1/1", "bytes/rxe1:1/2"];

fn a_short_message_is_one_inline_send() {
    for (limit, len, sends) in [("220", 8, [1, 0]), ("220", 300, [0, 1]), ("0", 8, [0, 1])] {
        let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_INLINE", limit)]);
        let names = ["inline_sends", "buffered_sends"];
        assert_eq!(rise(&lab.near, names, || lab.pass(len)), sends, "{len} B under {limit}");
    }
}

fn a_long_message_is_read_in_place_and_crosses_the_cable() {
    let (lab, before) = (Lab::new(&[ONE_RAIL]), device_counter(1, "rcvd_pkts"));
    assert_eq!(rise(&lab.far, ["reads", PAIRS[0]], || lab.pass(1 << 20)), [1, 1 << 20]);
    assert!(device_counter(1, "rcvd_pkts") - before >= (1 << 20) / 4096);
}

fn two_rails_share_a_long_message() {
    let lab = Lab::new(&[]);
    let rails = [PAIRS[0], "bytes/rxe3:1/0"];
    assert_eq!(rise(&lab.far, rails, || lab.pass(1 << 20)), [1 << 19; 2]);
}

fn queue_pairs_split_a_message_at_aligned_offsets() {
    let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_QUEUE_PAIRS", "3"), ("UCR_IB_SPLIT", "y")]);
    assert_eq!(rise(&lab.far, PAIRS, || lab.pass(100_000)), [261 * 128, 260 * 128, 33_312]);
}

fn queue_pairs_take_messages_in_turn() {
    let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_QUEUE_PAIRS", "3")]);
    assert_eq!(rise(&lab.far, PAIRS, || (0..6).for_each(|_| lab.pass(100_000))), [200_000; 3]);
}

fn the_completion_notice_is_separate_above_the_threshold() {
    let lab = Lab::new(&[ONE_RAIL, WRITES, ("UCR_PROTOCOLS", "rendezvous")]);
    let names = ["writes", "joined_immediates", "separate_immediates"];
    assert_eq!(rise(&lab.near, names, || lab.pass(8192)), [1, 1, 0]);
    assert_eq!(rise(&lab.near, names, || lab.pass(8193)), [2, 0, 1]);
    assert_eq!(counter(&lab.far, "reads"), 0);
}

fn a_transfer_is_cut_into_pieces_within_the_ports_limit() {
    let lab = Lab::new(&[ONE_RAIL]);
    assert_eq!(rise(&lab.far, ["reads"], || lab.pass((8 << 20) + 1)), [3]);
}
