//! The cost of choosing a protocol: a lookup for each long message, and a build for each new set of
//! transports.

use std::hint::black_box;

use criterion::{BatchSize, Criterion, Throughput};
use ucp::MemoryKind::Host;
use ucp::{Case, Context, Reach};
use ucr_test::Random;

fn lookup(criterion: &mut Criterion, name: &str, reach: Reach) {
    let paths = Context::new().unwrap().paths(reach).expect("UCX_TLS leaves a path");
    let mut random = Random::new(1);
    // Every magnitude is as likely as any other, so the branch predictor learns little.
    let sizes: Vec<usize> = (0..4096).map(|_| 1 << random.up_to(24)).collect();
    let mut group = criterion.benchmark_group("lookup");
    group.throughput(Throughput::Elements(sizes.len() as u64)).bench_function(name, |bencher| {
        bencher.iter(|| {
            for &size in &sizes {
                black_box(paths.table(black_box(Case::new(Host, Host))).at(size).protocol);
            }
        });
    });
}

/// A context builds its tables once, and later connections find them.
fn build(criterion: &mut Criterion, name: &str, reach: Reach) {
    let mut group = criterion.benchmark_group("tables");
    let fresh = || Context::new().unwrap();
    group.bench_function(format!("{name}/build"), |bencher| {
        bencher.iter_batched_ref(fresh, |context| context.paths(reach), BatchSize::PerIteration);
    });
    let context = fresh();
    group.bench_function(format!("{name}/find"), |bencher| bencher.iter(|| context.paths(reach)));
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, reach) in [("host", Reach::Host), ("network", Reach::Network)] {
        lookup(&mut criterion, name, reach);
        build(&mut criterion, name, reach);
    }
    criterion.final_summary();
}
