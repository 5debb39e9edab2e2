//! `ucr perf`. No test here looks at a timing, beyond its being there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::{assert_says, complaint, json, named, output, ucr};

fn results(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

/// A command that is killed if the test fails first.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// A listener on loopback, and its address.
    fn listener() -> (Self, String) {
        let mut listener = Self::start(&mut ucr("perf --listen 127.0.0.1:0"));
        let mut line = String::new();
        BufReader::new(listener.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        (listener, line.trim().strip_prefix("Listening on ").unwrap().into())
    }

    /// A long measurement that has begun, and its peer.
    fn with_peer(command: &mut Command) -> (Self, Pid) {
        let mut leader = Self::start(command.args(["--time", "1h"]));
        let lines = BufReader::new(leader.0.stdout.as_mut().unwrap()).lines();
        lines.map(Result::unwrap).find(|line| line.contains("p50")).unwrap();
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", leader.0.id()));
        (leader, Pid::from_raw(children.unwrap().trim().parse().unwrap()))
    }

    /// The exit code and stderr, once every process that holds stderr has ended.
    fn end(&mut self) -> (Option<i32>, String) {
        let mut said = String::new();
        self.0.stderr.as_mut().unwrap().read_to_string(&mut said).unwrap();
        (self.0.wait().unwrap().code(), said)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn by_default_each_transport_is_measured_or_explained() {
    let (facts, report) = (json(&mut ucr("info")), json(&mut ucr("perf --time 0 --size 64k")));
    for transport in facts["transports"].as_array().unwrap() {
        let name = transport["name"].as_str().unwrap();
        let row = results(&report).iter().find(|row| row["transport"] == name).unwrap();
        assert_says(&row["paths"].to_string(), if name == "cuda_copy" { "staged" } else { name });
    }
    assert_eq!(report["unusable"], facts["unusable"]);
    assert!(named(&facts["transports"], "tcp").is_some());
}

#[test]
fn every_test_runs_at_awkward_sizes() {
    let report = json(&mut ucr("perf -t self,shm,tcp --time 0 --window 3 --size 0,1,8193,300001"));
    // Atomics have one size, and a stream has no empty message.
    assert_eq!(results(&report).len(), 3 * (7 * 4 - 3 - 1));
    for row in results(&report) {
        assert!(row["latency_ns"]["samples"].as_u64().unwrap() > 0, "{row}");
        assert!(row["operations_per_second"].as_f64().unwrap() > 0.0, "{row}");
        assert_eq!(row["checked_bytes"] == 0, row["size"] == 0, "{row}");
    }
}

#[test]
fn it_needs_no_service_thread() {
    let text = output(ucr("perf -t shm,tcp --time 0 --size 8").env("UCR_SERVICE_THREAD", "n"));
    assert_says(&text, "arrived intact");
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let report = json(ucr("perf TAG -t self --time 0 -s").arg("8, 1.5KB,64 KiB,1k..3k,"));
    let sizes: Vec<_> = results(&report).iter().map(|row| row["size"].clone()).collect();
    assert_eq!(sizes, [8, 1536, 65536, 1024, 2048, 3072]);
}

#[test]
fn tests_and_transports_are_read_as_people_type_them() {
    let report = json(&mut ucr("perf Tag, put -t SM, --time 0 -s 8"));
    let row = |it: &serde_json::Value| format!("{} {}", it["test"], it["transport"]);
    assert!(results(&report).iter().map(row).eq([r#""tag" "shm""#, r#""put" "shm""#]), "{report}");
}

#[test]
fn a_bad_option_is_refused_with_what_was_expected() {
    for (arguments, expected) in [
        ("tags_lat", "possible values: tag"),
        ("--size 2g", "up to 1 GiB"),
        ("--size 8k..1k", "backwards"),
        ("--window 0", "1..=4096"),
        ("--time soon", "500ms"),
        ("--memory disk", "cuda-managed"),
        ("--transport ,", "the usable ones are"),
        ("--transport pigeon", "the usable ones are"),
        ("--connect 127.0.0.1:99999", "65535"),
        ("--listen 127.0.0.1:0 --size 8", "cannot be used with"),
    ] {
        assert_says(&complaint(ucr("perf").args(arguments.split(' '))), expected);
    }
    assert_says(&complaint(ucr("perf -t shm").env("UCX_TLS", "tcp")), "UCX_TLS=tcp leaves it out");
    assert_says(&complaint(ucr("perf -m gpu").env("UCX_TLS", "^cuda")), "cuda memory is unusable");
}

#[test]
fn a_listener_serves_one_client_and_ends() {
    let (mut listener, address) = Running::listener();
    assert_says(&complaint(&mut ucr(&format!("perf --listen {address}"))), "already in use");
    let mut client = ucr(&format!("perf tag get --time 0 -s 8 --connect {address}"));
    assert_eq!(results(&json(client.env("UCX_TLS", "tcp")))[0]["paths"][0], "inline (tcp)");
    assert_eq!(listener.end(), (Some(0), String::new()));
}

#[test]
fn a_listener_refuses_another_program() {
    let (mut listener, address) = Running::listener();
    let mut stranger = TcpStream::connect(address).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n").unwrap();
    let (code, said) = listener.end();
    assert_eq!(code, Some(1));
    assert_says(&said, "not `ucr perf`");
}

/// With different seeds the two ends disagree on every byte, as if the transport had garbled them.
#[test]
fn wrong_data_fails_each_test() {
    for test in ["tag", "am", "stream", "put", "get", "atomic", "put-signal"] {
        let (mut listener, address) = Running::listener();
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client =
            ucr(&format!("perf {test} -s 8 --connect {}", relay.local_addr().unwrap()));
        thread::spawn(move || {
            let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(address).unwrap());
            thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &far, &mut &near));
                for line in BufReader::new(&near).lines().map_while(Result::ok) {
                    let mut message: Value = serde_json::from_str(&line).unwrap();
                    message.get_mut("seed").into_iter().for_each(|seed| *seed = 1.into());
                    let _ = (&far).write_all(format!("{message}\n").as_bytes());
                }
                let _ = far.shutdown(Shutdown::Both);
            });
        });
        // The relay delays the peer's reason, so either end may be the one to name it.
        assert_says(&(complaint(&mut client) + &listener.end().1), "wrong data: byte");
    }
}

#[test]
fn a_killed_peer_is_an_error() {
    for arguments in ["perf tag -t shm", "perf put -t shm", "perf stream -t tcp"] {
        let (mut leader, peer) = Running::with_peer(&mut ucr(arguments));
        kill(peer, Signal::SIGKILL).unwrap();
        let (code, said) = leader.end();
        assert_eq!(code, Some(1), "{said}");
        assert_says(&said, "peer");
    }
}

#[test]
fn a_stopped_peer_is_an_error_and_is_not_left_behind() {
    let (mut leader, peer) =
        Running::with_peer(ucr("perf tag -t shm").env("UCR_NETWORK_TIMEOUT", "3s"));
    kill(peer, Signal::SIGSTOP).unwrap();
    assert_says(&leader.end().1, "silent for 3s");
}

#[test]
fn the_peer_ends_with_a_killed_leader() {
    let (mut leader, peer) = Running::with_peer(&mut ucr("perf tag -t shm"));
    // Stopped, it cannot leave by itself.
    kill(peer, Signal::SIGSTOP).unwrap();
    leader.0.kill().unwrap();
    assert_eq!(leader.end(), (None, String::new()));
}

#[test]
fn every_collective_is_measured_through_shared_memory_or_messages() {
    for (transports, through) in [("sm,self", "shared memory"), ("tcp,self", "messages")] {
        let report =
            json(ucr("perf collectives -n 3 -s 5,70k --time 1ms").env("UCX_TLS", transports));
        let sums: Vec<_> =
            results(&report).iter().filter(|it| it["test"] == "all-reduce").collect();
        assert_eq!((results(&report).len(), &sums[0]["size"]), (1 + 8 * 2, &8.into()));
        assert!(
            sums.iter().all(|it| it["through"] == through && it["time_ns"].as_f64() > Some(0.0))
        );
    }
    assert_says(&complaint(&mut ucr("perf collectives sum")), "possible values: barrier, ");
}
