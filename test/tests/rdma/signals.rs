//! Puts with signals, which immediates announce.

use std::time::{Duration, Instant};

use ucp::raw::Remote;
use ucr_test::{Operation, Region, assert_same};

use crate::cables::Fault;
use crate::lab::{Lab, ONE_RAIL, counter, holding, pattern, rise};
use crate::one_sided::{ADAPTER_ATOMICS, ADD};

crate::cases! {
    each_queue_pair_brings_an_immediate,
    a_burst_of_signals_is_given_once_each,
    a_signal_waits_for_no_acknowledgement_and_is_not_repeated,
    a_put_succeeds_if_its_target_leaves_on_the_signal,
    a_signal_is_withheld_while_one_rail_lacks_its_part,
    a_signal_follows_the_puts_before_it,
    a_word_that_takes_the_adapters_atomics_gets_one,
}

const LEN: usize = 200_000;

/// Memory of the far worker's, with keys that have been used once.
struct Target {
    lab: Lab,
    data: (Region, ucp::RemoteKey),
    word: (Region, ucp::RemoteKey),
}

impl Target {
    fn new(lab: Lab) -> Self {
        let [data, word] = [2 * LEN, 16].map(|len| lab.region(len)).map(|it| {
            let key = it.key();
            (it, key)
        });
        let target = Self { lab, data, word };
        target.pass(&pattern(0, LEN));
        target
    }

    fn put(&self, bytes: &[u8]) -> Operation {
        let Self { lab: Lab { near, .. }, data: (data, key), word: (word, word_key) } = self;
        near.put_with_signal(
            (key, Remote::At(data.address(0)), holding(near, bytes)),
            (word_key, word.address(word.first_word()), ADD),
        )
    }

    fn signals(&self) -> u64 {
        self.word.0.word(self.word.0.first_word()) / ADD.operand
    }

    #[track_caller]
    fn expect(&self, signals: u64, bytes: &[u8]) {
        self.lab.until("the signal comes", || self.signals() == signals);
        assert_same(&self.data.0.part(0, bytes.len()), bytes, "the data behind a signal");
    }

    #[track_caller]
    fn pass(&self, bytes: &[u8]) {
        let (before, put) = (self.signals(), self.put(bytes));
        self.expect(before + 1, bytes);
        [put, self.lab.near.flush()].iter().for_each(|it| self.lab.succeed(it));
        assert_eq!(self.signals(), before + 1);
    }
}

fn each_queue_pair_brings_an_immediate() {
    let split = [("UCR_IB_QUEUE_PAIRS", "2"), ("UCR_IB_SPLIT", "y")];
    let joined = [ONE_RAIL, ("UCR_IB_ADAPTIVE_THRESHOLD", "1m")];
    for (changes, counts) in
        [(&[ONE_RAIL][..], [2, 0, 1]), (&joined, [1, 1, 0]), (&split, [8, 0, 4])]
    {
        let target = Target::new(Lab::new(changes));
        let names = ["writes", "joined_immediates", "separate_immediates"];
        assert_eq!(rise(&target.lab.near, names, || target.pass(&pattern(1, LEN))), counts);
    }
}

/// They are more than a queue pair has receives for.
fn a_burst_of_signals_is_given_once_each() {
    let target = Target::new(Lab::new(&[ONE_RAIL]));
    let mut puts: Vec<_> = (1..=70).map(|seed| target.put(&pattern(seed, 9000))).collect();
    puts.push(target.lab.near.flush());
    puts.iter().for_each(|put| target.lab.succeed(put));
    target.expect(71, &pattern(70, 9000));
    assert_eq!(counter(&target.lab.near, "separate_immediates"), 71);
}

/// Nothing gets back to the first rail, so the near end cannot know that its write was done.
fn a_signal_waits_for_no_acknowledgement_and_is_not_repeated() {
    let target = Target::new(Lab::new(&[]));
    let (bytes, _fault) = (pattern(1, 20_000), Fault::netem(0, "loss 100%"));
    let put = target.put(&bytes);
    target.expect(2, &bytes);
    assert!(!put.is_over() && counter(&target.lab.near, "failed_paths") == 0);
    target.data.0.write(0, &pattern(2, 20_000));
    [put, target.lab.near.flush()].iter().for_each(|it| target.lab.succeed(it));
    target.expect(2, &pattern(2, 20_000));
}

/// The near end makes no call, and has no service thread, until the far one has said that it is gone.
fn a_put_succeeds_if_its_target_leaves_on_the_signal() {
    let target = Target::new(Lab::new(&[ONE_RAIL, ("UCR_SERVICE_THREAD", "n")]));
    let (Lab { near, far }, bytes) = (&target.lab, pattern(1, 20_000));
    let (put, flush) = (target.put(&bytes), near.flush());
    let deadline = Instant::now() + Duration::from_secs(60);
    while target.signals() < 2 {
        assert!(Instant::now() < deadline, "the signal did not come");
        far.progress();
    }
    far.enter().shut_down();
    [put, flush].iter().for_each(|it| target.lab.succeed(it));
    assert_same(&target.data.0.part(0, bytes.len()), &bytes, "the data behind the signal");
}

fn a_signal_is_withheld_while_one_rail_lacks_its_part() {
    let target = Target::new(Lab::new(&[]));
    let _fault = Fault::netem(3, "loss 100%");
    target.pass(&pattern(1, LEN));
    assert!(counter(&target.lab.near, "failed_paths") > 0);
}

/// The second rail is slow, and only the first put uses it.
fn a_signal_follows_the_puts_before_it() {
    let target @ Target { lab, data: (data, key), .. } =
        &Target::new(Lab::new(&[("UCX_RC_TIMEOUT", "8s")]));
    let _fault = Fault::netem(3, "delay 300ms");
    lab.near.put(key, Remote::At(data.address(LEN)), holding(&lab.near, &pattern(1, LEN)));
    target.put(&pattern(2, 20_000));
    target.expect(2, &pattern(2, 20_000));
    assert_same(&data.part(LEN, LEN), &pattern(1, LEN), "the put before");
}

fn a_word_that_takes_the_adapters_atomics_gets_one() {
    let target = Target::new(Lab::new(&[ONE_RAIL, ADAPTER_ATOMICS]));
    let names = ["atomics", "separate_immediates"];
    assert_eq!(rise(&target.lab.near, names, || target.pass(&pattern(1, LEN))), [1, 0]);
}
