//! Two hosts, each a network namespace, and what goes wrong between them.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use ucp::{Address, Endpoint, ErrorKind, Worker};

use crate::process::{Line, Process, skip};
use crate::rig::*;

crate::cases! {
    a_silent_network_is_an_error_within_the_time_limit: ALL;
    hosts_that_share_a_bridge_address_connect_on_the_real_link: ALL;
}

/// Runs the `ip` commands, which are separated by semicolons.
fn try_ip(commands: &str) -> Result<String, String> {
    let program = std::env::var("DEP_IPROUTE2").unwrap_or("ip".into());
    let run = |command: &str| {
        let output = Command::new(&program).args(command.split_whitespace()).output();
        let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        match output.status.success() {
            true => Ok(text(&output.stdout)),
            false => Err(format!("ip {command}: {}", text(&output.stderr))),
        }
    };
    commands.split(';').map(run).collect()
}

fn ip(commands: &str) -> String {
    try_ip(commands).unwrap()
}

/// Gives host 1 or 2 its end of the wire, and returns a worker there.
fn bring_up(host: u8, settings: &[(&str, &str)], line: &Line) -> Worker {
    ip(&format!("link set lo up; address add 192.0.2.{host}/24 dev wire; link set wire up"));
    line.meet();
    while !ip("link show wire").contains("state UP") {}
    worker_with("all", &[&[("UCX_NET_DEVICES", "all")], settings].concat())
}

/// Makes this process host 1, and starts host 2, which runs `body`. Both run `prepare` first.
fn two_hosts(
    prepare: fn(u8),
    settings: &[(&str, &str)],
    body: impl FnOnce(&Worker, &Address, &Line),
) -> (Worker, Process) {
    isolate();
    try_ip("link add trial type veth; link delete trial").unwrap_or_else(|error| skip(error));
    let second = Process::fork(|line| {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        prepare(2);
        (0..2).for_each(|_| line.meet());
        body(&bring_up(2, settings, line), &line.hear_address(), line);
    });
    prepare(1);
    second.line.meet();
    ip(&format!("link add wire type veth peer name wire netns {}", second.pid));
    second.line.meet();
    let me = bring_up(1, settings, &second.line);
    second.line.say(&me.address().to_bytes());
    (me, second)
}

/// Frames go to a station that is not there, and nothing says so.
fn lose_frames_to(host: u8) {
    ip(&format!(
        "neighbour replace 192.0.2.{host} lladdr 02:00:00:00:00:99 nud permanent dev wire"
    ));
}

/// One connection is idle, one has data to send, and one has yet to be made.
fn a_silent_network_is_an_error_within_the_time_limit(_: &'static str) {
    let (settings, limit) = by_form((&[("UCR_NETWORK_TIMEOUT", "4s")][..], 4), (&[], 30));
    let (me, second) = two_hosts(
        |_| {},
        settings,
        |first, _, line| {
            let workers = [(); 3].map(|()| first.context().worker().unwrap());
            workers.iter().for_each(|worker| line.say(&worker.address().to_bytes()));
            line.hear();
            lose_frames_to(1);
            line.meet();
        },
    );
    let peers = [(); 3].map(|()| me.endpoint(&second.line.hear_address()).unwrap());
    peers[..2].iter().for_each(|peer| peer.send(1, ()).wait().unwrap());
    std::thread::sleep(Duration::from_millis(300));
    lose_frames_to(2);
    second.line.meet();
    let start = Instant::now();
    let send = |peer: &Endpoint| peer.send_synchronous(1, ()).start();
    let requests = [peers[0].watch().start(), send(&peers[1]), send(&peers[2])];
    let kinds = requests.map(|request| {
        let error = request.wait().unwrap_err().error;
        eprintln!("by {:.1?}: {error}", start.elapsed());
        assert!(error.to_string().contains("UCR_NETWORK_TIMEOUT"));
        error.kind()
    });
    assert_eq!(kinds, [ErrorKind::PeerLost, ErrorKind::PeerLost, ErrorKind::Unreachable]);
    assert!(start.elapsed() < Duration::from_secs(limit + 2));
}

/// Each host lists first an address that the other has too, and one that leads nowhere.
fn hosts_that_share_a_bridge_address_connect_on_the_real_link(_: &'static str) {
    let add_bridges = |host| {
        ip(&format!(
            "link add docker0 type veth peer name port0; link set port0 up; link set docker0 up;
             address add 198.51.100.1/24 dev docker0; address add 203.0.113.{host}/24 dev docker0;
             neighbour add 203.0.113.{} lladdr 02:00:00:00:00:99 nud permanent dev docker0",
            3 - host
        ));
        while !ip("link show docker0").contains("state UP") {}
    };
    let (me, second) = two_hosts(add_bridges, &[], |worker, first, line| {
        line.say(&worker.address().to_bytes());
        worker.receive(1, ()).wait().unwrap();
        echo(&worker.endpoint(first).unwrap());
    });
    let address = second.line.hear_address();
    let listed = format!("{address:?}");
    let place = |ip| listed.find(ip).unwrap();
    assert!(place("198.51.100.1").max(place("203.0.113.2")) < place("192.0.2.2"), "{listed}");
    let (peer, start) = (me.endpoint(&address).unwrap(), Instant::now());
    peer.send(1, ()).wait().unwrap();
    eprintln!("connected in {:.1?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(2));
    converse(&peer);
}
