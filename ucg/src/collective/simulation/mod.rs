//! The real schedules, executor and boards on many simulated ranks, against a naive model.
//!
//! `UCR_TEST_SEED` picks other cases, and `UCR_TEST_FULL=1` runs more.

mod model;
mod numbers;
mod world;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use rand::prelude::*;

use self::model::{Case, Trial};
use self::world::{Fate, World};
use super::{Datatype, Kind, Medium, Op, Problem, Reduction};

fn seeded(salt: u64) -> StdRng {
    let seed = std::env::var("UCR_TEST_SEED").map_or(0, |it| it.parse().unwrap());
    StdRng::seed_from_u64(seed << 32 | salt)
}

fn reductions() -> Vec<Reduction> {
    Datatype::ALL
        .iter()
        .flat_map(|&it| Op::ALL.map(|op| Reduction::new(it, op)))
        .flatten()
        .collect()
}

fn even(kind: Kind, count: usize) -> Case {
    let reduction = kind.reduces().then(|| Reduction::new(Datatype::F64, Op::Sum).unwrap());
    Case { kind, reduction, root: 0, count, is_uneven: false, in_place: false }
}

/// Runs the `trials` one after another, with no rank waiting for the others in between.
fn attempt(world: &mut World, random: &mut StdRng, size: usize, trials: &mut [Trial]) {
    let calls: Vec<Vec<_>> =
        (0..size).map(|rank| trials.iter_mut().map(|it| it.call(rank)).collect()).collect();
    let ended = |index: usize, begun| {
        assert!(
            calls[0][index].kind != Kind::Barrier || begun == size,
            "a rank left a barrier early"
        )
    };
    assert_eq!(world.run(random, &calls, ended), vec![Fate::Done; size]);
}

fn run(world: &mut World, random: &mut StdRng, size: usize, cases: &[Case]) {
    let mut trials: Vec<_> = cases.iter().map(|&case| Trial::new(random, case, size)).collect();
    attempt(world, random, size, &mut trials);
    trials.iter().for_each(Trial::check);
}

/// The collectives and algorithms that have been chosen.
type Seen = Arc<Mutex<BTreeSet<String>>>;

/// Ranks on any hosts, which take any algorithm that can do the job, with windows of any size.
fn any_world(random: &mut StdRng, size: usize, seen: &Seen) -> World {
    let hosts: Vec<_> = match random.random_range(0..4) {
        0 => (0..size as u32).collect(),
        1 => Some(random.random_range(1..=size as u32))
            .iter()
            .flat_map(|&count| (0..size).map(|_| random.random_range(0..count)).collect::<Vec<_>>())
            .collect(),
        _ => vec![0; size],
    };
    let (salt, window) = (random.random::<u32>(), *[256, 4096, 1 << 22].choose(random).unwrap());
    let cores = |host: u32| (!(host ^ salt).is_multiple_of(4)).then_some(2);
    World::new(random, &hosts, cores, |plans| {
        let seen = seen.clone();
        plans.with_choices(window, move |problem| {
            let (all, len) = (problem.candidates(), if problem.is_blind { 0 } else { problem.len });
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((
                salt,
                problem.kind as u8,
                len,
            ));
            let chosen = all[hash as usize % all.len()].0;
            seen.lock().unwrap().insert(format!("{} by {chosen}", problem.kind));
            chosen
        })
    })
}

#[test]
fn every_collective_type_and_algorithm_agrees_with_the_model() {
    let (random, seen, all) = (&mut seeded(1), Seen::default(), reductions());
    let mut reductions = all.iter().cycle();
    let rounds = if std::env::var_os("UCR_TEST_FULL").is_some() { 60 } else { 6 };
    for size in (1..=67).cycle().take(67 * rounds) {
        let mut case = |kind: Kind| {
            let has_blocks = kind.blocks(2, true).contains(&2);
            let reduction = kind.reduces().then(|| *reductions.next().unwrap());
            let most = (1 << random.random_range(0..22)) / size / if has_blocks { size } else { 1 };
            Case {
                kind,
                reduction,
                root: if kind.has_root() { random.random_range(0..size) } else { 0 },
                count: random.random_range(
                    0..=3 + most / reduction.map_or(1, |it| it.datatype().size().max(4)),
                ),
                is_uneven: has_blocks && random.random(),
                in_place: random.random(),
            }
        };
        let mut cases = Kind::ALL.map(&mut case);
        cases.shuffle(random);
        run(&mut any_world(random, size, &seen), random, size, &cases);
    }
    let problem = |(kind, medium)| Problem { kind, ranks: 5, len: 1, is_blind: false, medium };
    let problems = Kind::ALL
        .into_iter()
        .flat_map(|kind| [(kind, Medium::Network), (kind, Medium::SharedMemory { cores: 2 })])
        .map(problem);
    let wanted = problems.flat_map(|it| {
        it.candidates().into_iter().map(move |(way, _)| format!("{} by {way}", it.kind))
    });
    assert_eq!(*seen.lock().unwrap(), wanted.collect());
    assert_eq!(all.len(), 10 * 10 + 5 * 5 + 3 * 3);
}

#[test]
fn every_reduction_is_right_in_its_vectors_and_after_them() {
    let (random, seen) = (&mut seeded(2), Seen::default());
    for (reduction, size) in reductions().into_iter().flat_map(|it| [(it, 2), (it, 5)]) {
        let case = Case {
            reduction: Some(reduction),
            in_place: random.random(),
            ..even(Kind::AllReduce, 2500)
        };
        run(&mut any_world(random, size, &seen), random, size, &[case, Case { count: 1, ..case }]);
    }
}

#[test]
fn ranks_that_run_ahead_lap_the_board_without_harm() {
    let random = &mut seeded(3);
    for (kind, size) in [Kind::Reduce, Kind::Broadcast]
        .into_iter()
        .flat_map(|it| [(it, 2), (it, 3)])
        .cycle()
        .take(16)
    {
        let cases: Vec<_> = (0..700)
            .map(|_| even(kind, *[1, 1, 1, 7, 300, 3000].choose(random).unwrap()))
            .collect();
        run(&mut World::new(random, &vec![0; size], |_| Some(2), |it| it), random, size, &cases);
    }
}

#[test]
fn inexact_sums_have_the_same_bits_on_every_rank_and_every_time() {
    let (random, seen) = (&mut seeded(4), Seen::default());
    for size in (2..=67).step_by(5).cycle().take(60) {
        let (case, seed) = (even(Kind::AllReduce, random.random_range(1..3000)), random.random());
        let mut trials = [(); 2].map(|()| Trial::new(random, case, size));
        trials.iter_mut().for_each(|trial| trial.roughen(&mut StdRng::seed_from_u64(seed)));
        attempt(&mut any_world(random, size, &seen), random, size, &mut trials);
        assert!(
            (0..size)
                .all(|rank| trials.iter().all(|it| it.output(rank, 0) == trials[0].output(0, 0)))
        );
    }
}

#[test]
fn a_rank_with_another_count_is_found_out_and_nothing_is_overrun() {
    let random = &mut seeded(5);
    for (size, hosts) in (2..=9).flat_map(|size| [(size, 1), (size, 2), (size, size)]) {
        for kind in
            [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::AllGather, Kind::Broadcast]
        {
            let mut trials = [10, 11].map(|count| Trial::new(random, even(kind, count), size));
            let odd = random.random_range(0..size);
            let calls: Vec<_> =
                (0..size).map(|rank| vec![trials[usize::from(rank == odd)].call(rank)]).collect();
            let hosts: Vec<_> = (0..size).map(|rank| (rank % hosts) as u32).collect();
            let fates =
                World::new(random, &hosts, |_| Some(2), |it| it).run(random, &calls, |_, _| ());
            assert!(
                fates.contains(&Fate::Refused),
                "{kind} on {hosts:?} with rank {odd} odd: {fates:?}"
            );
            trials.iter().for_each(Trial::check_bounds);
        }
    }
}

#[test]
fn a_thousand_ranks_take_logarithmic_steps_for_short_data_and_send_the_least_for_long() {
    const SIZE: usize = 1000;
    const LONG: usize = 48 << 10;
    let random = &mut seeded(6);
    for each in [1, 8, 250] {
        let hosts: Vec<_> = (0..SIZE as u32).map(|rank| rank / each).collect();
        let (world, log) = (
            &mut World::new(random, &hosts, |_| Some(256), |it| it),
            (SIZE as u32 / each).ilog2() as usize + 1,
        );
        for kind in Kind::ALL {
            run(
                world,
                random,
                SIZE,
                &[Case { root: if kind.has_root() { 617 } else { 0 }, ..even(kind, 1) }],
            );
            // Only the collectives with windows go through each host's leader.
            let most = if kind.has_windows() { 2 * log } else { 10 };
            let sent = world.take_traffic().messages;
            assert!(
                sent <= most,
                "a rank sent {sent} messages in a {kind}, with {each} on each host"
            );
        }
        if each == 8 {
            run(world, random, SIZE, &[even(Kind::AllReduce, LONG / 8 * 4)]);
            // Twice the data is the least, and a rank that stands for two sends it once more.
            assert!(world.take_traffic().bytes <= 3 * 4 * LONG);
        }
    }
}
