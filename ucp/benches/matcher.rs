//! The cost of one match, from 10 to 100,000 queued entries, with MPI's tags and wildcards.

#![allow(unused, reason = "only a part of the matcher is measured, and its tests are not run")]

#[path = "../src/tag/buckets.rs"]
mod buckets;
#[path = "../src/data/mod.rs"]
mod data;
#[path = "../src/tag/lists.rs"]
mod lists;
#[path = "../src/tag/matcher.rs"]
mod matcher;
#[path = "../src/tag/posted.rs"]
mod posted;
#[path = "../src/request/mod.rs"]
mod request;
#[path = "../src/stamp.rs"]
mod stamp;
#[path = "../src/tag/unexpected.rs"]
mod unexpected;
#[path = "../src/wire.rs"]
mod wire;

use std::hint::black_box;
use std::num::NonZeroU64;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use matcher::Envelope;
use posted::Posted;
use request::{Pool, Record, Selector};
use unexpected::Unexpected;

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

fn post(queue: &mut Posted, pool: &Pool, wanted: Selector) -> Record {
    let receive = pool.take();
    receive.post(wanted, None, data::Run::EMPTY);
    queue.push(receive);
    receive
}

fn match_posted(queue: &mut Posted, pool: &Pool, order: &[u64]) {
    for tag in 0..order.len() as u64 {
        post(queue, pool, selector(tag));
    }
    for &tag in order {
        let receive = queue.take_match(envelope(tag)).unwrap();
        assert_eq!(receive.selector().tag, envelope(tag).tag);
        // SAFETY: it is pooled, and in no queue.
        unsafe { receive.recycle() };
    }
}

fn matching(criterion: &mut Criterion) {
    let pool = Pool::new();
    sweep(criterion, "posted", |queue, order| match_posted(queue, &pool, order));
    sweep(criterion, "posted behind a wildcard", |queue, order| {
        let wildcard = post(queue, &pool, Selector { tag: 1, mask: COMMUNICATOR, source: None });
        match_posted(queue, &pool, order);
        queue.remove(wildcard);
        // SAFETY: it is pooled, and in no queue.
        unsafe { wildcard.recycle() };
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
