//! Three workers on awkward in-memory wires do random things, and a model checks what comes of them.
//!
//! A seed decides the settings, the wires, the operations and the order of progress calls.
//! `UCR_TEST_SEED=N` replays one seed and prints its steps, and `UCR_TEST_SEED=FIRST..END` runs a range.

mod active;
mod one_sided;
mod stream;
mod tagged;
mod wake_ups;
mod world;

use std::panic::catch_unwind;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Failed, Trial};

use crate::world::World;

const STEPS: usize = 400;
/// One seed in this many also simulates [wake-ups](wake_ups), which takes far longer.
const WAKING: u64 = 25;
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
    let run = |seed: u64| {
        simulate(seed, verbose);
        if seed.is_multiple_of(WAKING) {
            wake_ups::simulate(seed);
        }
    };
    let failed: Vec<_> = seeds.filter(|&seed| catch_unwind(|| run(seed)).is_err()).collect();
    match failed.is_empty() {
        true => Ok(()),
        false => Err(format!("replay one of {failed:?} with UCR_TEST_SEED").into()),
    }
}

fn batches(seeds: std::ops::Range<u64>) -> impl Iterator<Item = Trial> {
    let (size, end) = (seeds.end.saturating_sub(seeds.start).div_ceil(BATCHES).max(1), seeds.end);
    seeds.step_by(size as usize).map(move |first| {
        Trial::test(format!("seeds_from_{first}"), move || run(first..end.min(first + size), false))
    })
}

fn a_seed_decides_the_run() -> Result<(), Failed> {
    let [first, second] = [(); 2].map(|()| Vec::from_iter((0..12).map(|it| simulate(it, false))));
    assert!(first == second && first[0] != first[1]);
    for sign in ["cancel", "cut", "Cancelled", "PeerLost"] {
        assert!(first.iter().flatten().any(|step| step.contains(sign)), "no run has a {sign}");
    }
    Ok(())
}

fn main() -> ExitCode {
    // Each seed would otherwise give its memory back, and have the kernel clear it again for the next.
    for (limit, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 1 << 30)] {
        // SAFETY: the call has no precondition.
        unsafe { libc::mallopt(limit, bytes) };
    }
    let trials = if let Ok(seed) = std::env::var("UCR_TEST_SEED") {
        let number = |text: &str| text.trim().parse().expect("UCR_TEST_SEED is N or FIRST..END");
        match seed.split_once("..") {
            Some((first, end)) => batches(number(first)..number(end)).collect(),
            None => {
                let seed = number(&seed);
                vec![Trial::test(format!("seed_{seed}"), move || run(seed..seed + 1, true))]
            }
        }
    } else {
        let replay = Trial::test("a_seed_decides_the_run", a_seed_decides_the_run);
        batches(0..300).chain([replay]).collect()
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
