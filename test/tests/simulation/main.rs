//! Three workers on awkward in-memory wires do random things, and a model checks what comes of them.
//!
//! A seed decides the settings, the wires, the operations and the order of progress calls.
//! `UCR_TEST_SEED=N` replays one seed and prints its steps; `UCR_TEST_FULL=1` runs many more.

mod active;
mod one_sided;
mod stream;
mod tagged;
mod world;

use std::panic::catch_unwind;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};

use crate::world::World;

const STEPS: usize = 400;
const BATCHES: u64 = 10;

/// One family of operations, with its model.
trait Traffic {
    /// Starts something.
    fn act(&mut self, world: &mut World);

    /// Checks what must hold after every step.
    fn observe(&mut self, _world: &World) {}

    /// Starts whatever is needed to bring its operations to an end, and says whether that is all.
    fn wind_down(&mut self, world: &mut World) -> bool;

    /// Checks the whole history, once every operation is over.
    fn check(&self, world: &World);
}

/// Returns the steps that were taken.
fn simulate(seed: u64, verbose: bool) -> Vec<String> {
    let mut world = World::new(seed, verbose);
    let mut families: [Box<dyn Traffic>; 4] = [
        Box::new(tagged::Tagged::default()),
        Box::new(active::Active::new(&world)),
        Box::new(stream::Streams::default()),
        Box::new(one_sided::OneSided::new(&mut world)),
    ];
    // Memory can only be deregistered, after a failed check too, once no wire has a use for it.
    let _cutter = world.cutter();
    let (haste, cuts) = (world.choose(&[2, 3, 10]), world.random.once_in(3));
    for _ in 0..STEPS {
        if cuts && world.random.once_in(STEPS / 2) {
            world.cut();
        }
        families[world.choose(&[0, 0, 0, 0, 1, 2, 3, 3])].act(&mut world);
        loop {
            world.observe();
            families.iter_mut().for_each(|family| family.observe(&world));
            if world.random.once_in(haste) {
                break;
            }
            world.progress();
        }
    }
    while families.iter_mut().map(|it| it.wind_down(&mut world)).filter(|done| !done).count() > 0
        || !world.is_quiet()
    {
        world.progress();
        world.observe();
        families.iter_mut().for_each(|family| family.observe(&world));
    }
    families.iter().for_each(|family| family.check(&world));
    std::mem::take(&mut world.log)
}

fn run(seeds: std::ops::Range<u64>, verbose: bool) -> Result<(), Failed> {
    let failed: Vec<_> =
        seeds.filter(|&seed| catch_unwind(|| simulate(seed, verbose)).is_err()).collect();
    match failed.is_empty() {
        true => Ok(()),
        false => Err(format!("replay one of {failed:?} with UCR_TEST_SEED").into()),
    }
}

fn a_seed_decides_the_run() -> Result<(), Failed> {
    let runs = [1, 1, 2, 2].map(|seed| simulate(seed, false));
    assert!(runs[0] == runs[1] && runs[2] == runs[3] && runs[0] != runs[2]);
    Ok(())
}

fn main() -> ExitCode {
    let trials = if let Ok(seed) = std::env::var("UCR_TEST_SEED") {
        let seed: u64 = seed.trim().parse().expect("UCR_TEST_SEED is a number");
        vec![Trial::test(format!("seed_{seed}"), move || run(seed..seed + 1, true))]
    } else {
        let size = if ucr_test::is_full() { 1000 } else { 30 };
        let batches = (0..BATCHES).map(|batch| batch * size).map(|first| {
            Trial::test(format!("seeds_from_{first}"), move || run(first..first + size, false))
        });
        batches.chain([Trial::test("a_seed_decides_the_run", a_seed_decides_the_run)]).collect()
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
