//! What is switched off, lacking or asked for differently fails alike on every rank.

use std::sync::Barrier;

use ucg::ErrorKind::*;
use ucg::MemoryKind::{Cuda, CudaManaged, Host};
use ucg::{EndpointMode, Group, Requirements};
use ucp::Address;

use crate::ranks::*;

crate::cases! {
    once: switches_refuse_and_messages_go_on, switches_refuse_and_messages_go_on_gpus,
        a_switch_refuses_when_the_peers_are_gone_or_silent, a_rank_without_gpu_support_fails_all,
        windows_that_differ_are_refused, requirements_that_differ_are_refused,
        unset_requirements_are_refused;
    each: ;
}

const SWITCHES: [&str; 2] = ["UCR_CUDA_VMM", "UCR_WINDOWS"];

/// Passes a message round the ring of ranks, on the group's own context.
fn messages_work(group: &Group, kind: ucg::MemoryKind) {
    let (context, rank, size) = (group.context(), group.rank(), group.size());
    let worker = context.worker().unwrap();
    let mut own = worker.address().to_bytes();
    own.resize(Address::MAX_LEN, 0);
    let next = Address::from_bytes(&group.all_gather(&own).unwrap()[(rank + 1) % size]).unwrap();
    let [from, to] =
        [(); 2].map(|()| context.allocate(1 << 16, kind, ucp::Rights::empty()).unwrap());
    from.write(0, vec![rank as u8 + 1; 1 << 16]).unwrap();
    let (receive, next) = (worker.receive(1, to).start(), worker.endpoint(&next).unwrap());
    next.send(1, &from).wait().unwrap();
    let mut received = vec![0u8; 1 << 16];
    receive.wait().unwrap().0.read(0, &mut received).unwrap();
    assert!(received == vec![((rank + size - 1) % size) as u8 + 1; 1 << 16]);
    group.barrier().unwrap();
}

fn switches_refuse(messages: ucg::MemoryKind) {
    for (switch, transports) in SWITCHES.into_iter().flat_map(|it| [(it, "all"), (it, TCP[0].1)]) {
        let (on, off): (Variables, Variables) =
            (&[("UCX_TLS", transports)], &[("UCX_TLS", transports), (switch, "n")]);
        for variables in [[off, off, off], [on, on, off]] {
            same(run(&variables, |group| {
                let errors = [
                    fails(group.window(4096, Cuda), InvalidUsage, switch),
                    fails(
                        group.device_communicator(&Requirements::default()),
                        InvalidUsage,
                        switch,
                    ),
                ];
                let on_host = [
                    group.window(4096, Host).err(),
                    group.communicator(&Requirements::default()).err(),
                ];
                assert_eq!(
                    on_host.map(|it| it.map(|it| it.kind())),
                    [(switch == "UCR_WINDOWS").then_some(InvalidUsage); 2]
                );
                messages_work(&group, messages);
                errors
            }));
        }
    }
}

fn switches_refuse_and_messages_go_on() {
    switches_refuse(Host);
}

fn switches_refuse_and_messages_go_on_gpus() {
    switches_refuse(Cuda);
}

fn a_switch_refuses_when_the_peers_are_gone_or_silent() {
    for (switch, stays) in [(SWITCHES[0], true), (SWITCHES[1], false)] {
        let (variables, over) =
            ([TCP[0], (switch, "n"), ("UCR_GROUP_TIMEOUT", "2s")], Barrier::new(2));
        run(&[&variables[..]; 2], |group| {
            if group.rank() == 0 {
                fails(group.window(4096, Cuda), InvalidUsage, switch);
                fails(group.device_communicator(&Requirements::default()), InvalidUsage, switch);
                group.barrier().unwrap_err();
            }
            let _group = stays.then_some(group);
            over.wait();
        });
    }
}

fn a_rank_without_gpu_support_fails_all() {
    same(run(&[&[("UCX_TLS", "^cuda")], &[]], |group| {
        let window = fails(group.window(4096, Cuda), Unsupported, "rank 0: no GPU transport");
        (window, fails(group.device_communicator(&Requirements::default()), Unsupported, "rank 0"))
    }));
}

fn windows_that_differ_are_refused() {
    same(run(&[TCP; 3], |group| {
        let odd = |usual, other| if group.rank() == 1 { other } else { usual };
        let errors = [
            fails(
                group.window(odd(64, 65), Host),
                InvalidUsage,
                "rank 1 came to the making of a window of 65",
            ),
            fails(
                group.window(odd(64, 0), Host),
                InvalidInput,
                "rank 1: a window has at least a byte",
            ),
            fails(group.window(odd(64, usize::MAX), Host), InvalidInput, "less than 1 TiB"),
            fails(group.window(64, CudaManaged), InvalidInput, "plain GPU memory"),
        ];
        group.window(64, Host).unwrap();
        errors
    }));
}

/// Rank 1 asks for each of these, and rank 0 for the default.
fn refused(odd: &[(Requirements, ucg::ErrorKind, &str)]) {
    same(run(&[TCP; 2], |group| {
        let own = |odd| if group.rank() == 1 { odd } else { Requirements::default() };
        let errors: Vec<_> = odd
            .iter()
            .map(|&(odd, kind, text)| fails(group.communicator(&own(odd)), kind, text))
            .collect();
        communicator(&group);
        errors
    }));
}

fn requirements_that_differ_are_refused() {
    let usual = Requirements::default();
    refused(&[
        (Requirements { channels: 2, ..usual }, InvalidUsage, "2 channels"),
        (Requirements { barriers: 0, ..usual }, InvalidUsage, "0 barriers"),
        (
            Requirements { endpoints: EndpointMode::FALL_BACK, ..usual },
            InvalidUsage,
            "endpoints that fall back",
        ),
        (Requirements { channels: u32::MAX, ..usual }, InvalidInput, "at most 1024"),
    ]);
}

fn unset_requirements_are_refused() {
    let usual = Requirements::default();
    let zeroed = Requirements { size: 0, version: 0, channels: 0, barriers: 0, ..usual };
    refused(&[
        (zeroed, InvalidUsage, "size 0 and version 0"),
        (Requirements { version: 2, ..usual }, InvalidUsage, "version 2"),
        (Requirements { size: 8, ..usual }, InvalidUsage, "size 8"),
    ]);
    run(&[TCP; 2], |group| fails(group.device_communicator(&zeroed), InvalidUsage, "size 0"));
}
