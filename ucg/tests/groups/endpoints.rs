//! Logical endpoints.

use std::collections::BTreeSet;

use ucg::ErrorKind::*;
use ucg::MemoryKind::Host;
use ucg::{Communicator, Endpoint, EndpointMode, Group, Requirements, Result};

use crate::ranks::*;

crate::cases! {
    once: stale_and_invented_endpoints_are_refused;
    each: ids_differ_and_offsets_agree, each_mode_gives_its_answer, puts_gets_and_adds_reach_every_rank;
}

fn with_mode(group: &Group, endpoints: EndpointMode) -> Result<Communicator> {
    group.communicator(&Requirements { endpoints, ..Requirements::default() })
}

fn ids_differ_and_offsets_agree(setup: Setup) {
    same(setup.run(3, |group| {
        let windows = [(); 2].map(|()| group.window(64, setup.kind).unwrap());
        let (communicator, place) =
            (with_mode(&group, EndpointMode::FALL_BACK).unwrap(), (&windows[0], 24));
        let mut all: Vec<_> =
            (0..3).map(|peer| communicator.endpoint(place, peer).unwrap()).collect();
        all.push(communicator.multicast(place).unwrap());
        assert_eq!(all.iter().map(|it| it.id).collect::<BTreeSet<_>>().len(), 4);
        assert!(all.iter().all(|it| it.offset == all[0].offset));
        assert_eq!(communicator.multicast((&windows[0], 0)).unwrap().offset + 24, all[0].offset);
        assert_ne!(communicator.multicast((&windows[1], 24)).unwrap().offset, all[0].offset);
        fails(communicator.endpoint(place, usize::MAX), InvalidInput, "has no rank -1");
        fails(communicator.endpoint(place, 3), InvalidInput, "has no rank 3");
        fails(communicator.multicast((&windows[0], 65)), InvalidInput, "outside");
        all
    }));
}

fn each_mode_gives_its_answer(setup: Setup) {
    same(setup.run(2, |group| {
        let (window, off) = (group.window(64, setup.kind).unwrap(), communicator(&group));
        fails(off.endpoint((&window, 0), 0), Unsupported, "unavailable");
        fails(off.multicast((&window, 0)), Unsupported, "unavailable");
        let endpoint =
            with_mode(&group, EndpointMode::FALL_BACK).unwrap().multicast((&window, 0)).unwrap();
        fails(off.add(endpoint, 1u32), Unsupported, "unavailable");
        let required =
            with_mode(&group, EndpointMode::REQUIRED).and_then(|it| it.multicast((&window, 0)));
        match setup.is_mapped() {
            true => assert_eq!(required, Ok(endpoint)),
            false => _ = fails(required.clone(), Unsupported, "rank 0 cannot map rank 1"),
        }
        required
    }));
}

fn puts_gets_and_adds_reach_every_rank(setup: Setup) {
    const ADDS: u32 = 10;
    setup.run(3, |group| {
        let (window, rank) = (group.window(128, setup.kind).unwrap(), group.rank());
        let communicator = with_mode(&group, EndpointMode::FALL_BACK).unwrap();
        let everyone = |offset| communicator.multicast((&window, offset)).unwrap();
        let next = |offset| communicator.endpoint((&window, offset), (rank + 1) % 3).unwrap();
        window.memory().write(64 + rank, &[rank as u8 + 1]).unwrap();
        communicator.put(everyone(64 + rank), (&window, 64 + rank), 1).unwrap();
        communicator.put(next(67), (&window, 64 + rank), 1).unwrap();
        for _ in 0..ADDS {
            communicator.add(everyone(0), rank as u32 + 1).unwrap();
            communicator.add(everyone(4), 0.5f32).unwrap();
            communicator.add(everyone(8), 1u64 << 40).unwrap();
            communicator.add(next(16), -0.25f64).unwrap();
        }
        communicator.flush().unwrap();
        group.barrier().unwrap();

        let sums = [
            &60u32.to_le_bytes()[..],
            &15f32.to_le_bytes(),
            &(30u64 << 40).to_le_bytes(),
            &(-2.5f64).to_le_bytes(),
        ];
        assert_eq!(read(&window, 0, 24), sums.concat());
        communicator.get((&window, 68), next(67), 1).unwrap();
        assert_eq!(read(&window, 64, 5), [1, 2, 3, (rank as u8 + 2) % 3 + 1, rank as u8 + 1]);
        group.barrier().unwrap();
    });
}

fn stale_and_invented_endpoints_are_refused() {
    let group = Group::threads(&context(&[]), 1).unwrap().remove(0);
    let (communicator, window) =
        (with_mode(&group, EndpointMode::REQUIRED).unwrap(), group.window(64, Host).unwrap());
    let stale = communicator.endpoint((&group.window(64, Host).unwrap(), 0), 0).unwrap();
    let own = communicator.endpoint((&window, 60), 0).unwrap();
    fails(communicator.add(stale, 1u32), InvalidInput, "has been freed");
    fails(communicator.add(Endpoint { id: 0, ..own }, 1u32), InvalidInput, "the id 0");
    fails(communicator.add(Endpoint { id: 2, ..own }, 1u32), InvalidInput, "the id 2");
    fails(communicator.add(own, 1u64), InvalidInput, "multiple");
    fails(communicator.put(own, (&window, 0), 5), InvalidInput, "outside");
    fails(
        communicator.get((&window, 0), communicator.multicast((&window, 8)).unwrap(), 1),
        InvalidInput,
        "multicast",
    );
    communicator.check().unwrap();
}
