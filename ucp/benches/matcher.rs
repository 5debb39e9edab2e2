//! The cost of one match, from 10 to 100,000 queued entries, with MPI's tags and wildcards.

#![allow(unused, reason = "only a part of the matcher is measured, and its tests are not run")]

#[path = "../src/tag/buckets.rs"]
mod buckets;
#[path = "../src/tag/lists.rs"]
mod lists;
#[path = "../src/tag/matcher.rs"]
mod matcher;
#[path = "../src/tag/posted.rs"]
mod posted;
#[path = "../src/tag/unexpected.rs"]
mod unexpected;

use std::hint::black_box;
use std::num::NonZeroU64;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use matcher::{Envelope, Posted, Selector, Unexpected};

/// Open MPI keeps the tag in the top 24 bits, the rank in the next 20 and the communicator below.
const ANY_SOURCE: u64 = !(0xf_ffff << 20);
const COMMUNICATOR: u64 = 0xf_ffff;

fn envelope(tag: u64) -> Envelope {
    Envelope { tag: tag << 40 | 1 << 20, source: NonZeroU64::MIN }
}

/// Every eighth receive takes any source.
fn selector(tag: u64) -> Selector {
    let mask = if tag.is_multiple_of(8) { ANY_SOURCE } else { !0 };
    Selector { tag: envelope(tag).tag, mask, source: None }
}

/// Times `round`, which queues the tags in rising order and then matches them in the order given.
fn sweep<Q: Default>(criterion: &mut Criterion, name: &str, round: impl Fn(&mut Q, &[u64])) {
    let mut group = criterion.benchmark_group(name);
    for count in [10, 1_000, 100_000] {
        group.throughput(Throughput::Elements(count));
        let orders: [(_, Vec<_>); 3] = [
            ("in order", (0..count).collect()),
            ("reversed", (0..count).rev().collect()),
            ("scattered", (0..count).map(|step| step * 61_813 % count).collect()),
        ];
        for (name, order) in orders {
            let mut queue = Q::default();
            group.bench_function(BenchmarkId::new(name, count), |bencher| {
                bencher.iter(|| round(&mut queue, black_box(&order)));
            });
        }
    }
}

fn match_posted(queue: &mut Posted<u64>, order: &[u64]) {
    for tag in 0..order.len() as u64 {
        queue.push(selector(tag), tag);
    }
    for &tag in order {
        assert_eq!(queue.take_match(envelope(tag)), Some(tag));
    }
}

fn matching(criterion: &mut Criterion) {
    sweep(criterion, "posted", match_posted);
    sweep(criterion, "posted behind a wildcard", |queue: &mut Posted<u64>, order| {
        let wildcard = queue.push(Selector { tag: 1, mask: COMMUNICATOR, source: None }, 0);
        match_posted(queue, order);
        assert!(queue.cancel(wildcard).is_some());
    });
    sweep(criterion, "unexpected", |queue: &mut Unexpected<u64>, order| {
        for tag in 0..order.len() as u64 {
            queue.push(envelope(tag), tag);
        }
        for &tag in order {
            assert_eq!(queue.take_match(selector(tag)), Some((envelope(tag), tag)));
        }
    });
}

criterion_group!(benches, matching);
criterion_main!(benches);
