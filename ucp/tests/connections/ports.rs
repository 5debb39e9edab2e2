//! `UCX_TCP_PORT_RANGE`.

use std::net::{SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};
use ucp::ErrorKind;

use crate::rig::context;

const PORTS: u16 = 64;

fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// The first of a run of ports, and sockets that hold them without listening.
fn reserve() -> (u16, Vec<Socket>) {
    let bind = |port| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&loopback(port).into()).ok().map(|()| socket)
    };
    let all_from = |first| Some((first, (first..first + PORTS).map(bind).collect::<Option<_>>()?));
    (20_000..32_000).step_by(PORTS.into()).find_map(all_from).expect("some ports are free")
}

#[test]
fn workers_take_every_free_port_of_the_range_and_then_say_that_it_is_full() -> ucp::Result<()> {
    let (first, reserved) = reserve();
    // Every other port is given up to listeners.
    reserved.iter().step_by(2).for_each(|socket| socket.set_reuse_address(true).unwrap());
    let range = format!("{first}-{}", first + PORTS - 1);
    let context = context("tcp", &[("UCX_TCP_PORT_RANGE", &range)]);
    let workers = (0..PORTS / 2).map(|_| context.worker()).collect::<ucp::Result<Vec<_>>>()?;
    for port in (first..first + PORTS).step_by(2) {
        TcpStream::connect(loopback(port)).unwrap();
    }
    let send = workers[0].endpoint(workers[1].address())?.send(1, vec![7u8; 8]).start();
    assert_eq!(workers[1].claim(1).wait()?.into_vec().wait()?, [7; 8]);
    send.wait()?;

    let full = context.worker().err().unwrap();
    assert_eq!(full.kind(), ErrorKind::OutOfResources);
    assert!(full.to_string().contains(&format!("UCX_TCP_PORT_RANGE={range} has no")), "{full}");
    // The range is not for the application's listeners.
    workers[0].listen("127.0.0.1:0").map(drop)
}
