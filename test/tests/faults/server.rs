//! A server whose clients come, freeze and vanish.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use ucp::{Call, Calls, Endpoint, ErrorKind, Listener, Request, Worker};

use crate::heap;
use crate::process::{PATIENCE, Process, Usage, status_bytes};
use crate::rig::*;
use crate::strangers::allow_descriptors;

crate::cases! {
    a_server_keeps_nothing_of_clients_that_freeze_and_vanish: SOCKETS;
    calls_that_time_out_leave_nothing_at_either_end: BOTH;
}

const ID: u16 = 1;
/// Too long to leave before it is received.
const REPLY: usize = 1 << 20;
const LULL: Duration = Duration::from_micros(500);
/// How many clients one process is.
const CROWD: usize = 100;

struct Server {
    worker: Worker,
    listener: Listener,
    calls: Calls,
    clients: Vec<Endpoint>,
    replies: Vec<Request<Vec<u8>>>,
    answered: usize,
    timed_out: usize,
}

impl Server {
    /// Admits and answers everybody until `done`.
    fn serve(&mut self, mut done: impl FnMut(&Self) -> bool) {
        until(&self.worker.clone(), || {
            while let Some(request) = self.listener.next().now().unwrap() {
                self.clients.push(self.worker.accept(request).unwrap());
            }
            while let Ok(Call { data, caller }) = self.calls.next().wait_for(LULL) {
                let len = if data.envelope().len == 0 { REPLY } else { 8 };
                self.replies.push(caller.reply(vec![1; len]).start());
                self.answered += 1;
            }
            for reply in self.replies.extract_if(.., Request::is_done) {
                let failure = reply.wait().err().map(|it| it.error.kind());
                self.timed_out += usize::from(failure == Some(ErrorKind::TimedOut));
            }
            done(self)
        });
    }

    /// Serves until `process` says something.
    fn hear(&mut self, process: &Process) -> Vec<u8> {
        self.serve(|_| process.line.has_news());
        process.line.hear()
    }
}

/// A process of clients that each take a long reply, ask for another, and freeze before it comes.
fn crowd(transport: &str, server: SocketAddr) -> Process {
    Process::fork(|line| {
        let worker = worker_with(transport, &[UNSERVED]);
        let calls = worker.calls(ID).unwrap();
        let clients = Vec::from_iter((0..CROWD).map(|_| worker.dial(server, b"").wait().unwrap()));
        for client in &clients {
            let reply = calls.call(client, (), PATIENCE).wait().unwrap();
            assert!(reply.into_vec().wait().unwrap() == vec![1; REPLY]);
        }
        line.meet();
        let brief = Duration::from_millis(300);
        let _calls = Vec::from_iter(clients.iter().map(|client| calls.call(client, (), brief)));
        line.meet();
    })
}

/// A client that says how long its median call takes, whenever it is asked.
fn regular(transport: &str, server: SocketAddr) -> Process {
    Process::fork(|line| {
        let worker = worker(transport);
        let (calls, server) = (worker.calls(ID).unwrap(), worker.dial(server, b"").wait().unwrap());
        loop {
            let mut times = [(); 201].map(|()| {
                let start = Instant::now();
                calls.call(&server, "?", PATIENCE).wait().unwrap();
                start.elapsed()
            });
            times.sort();
            line.say(format!("{:.0?}", times[100]).as_bytes());
            line.hear();
        }
    })
}

fn shared_memory() -> usize {
    status_bytes(
        &std::fs::read_to_string(format!("/proc/{}/status", Pid::this())).unwrap(),
        "RssShmem",
    )
}

fn a_server_keeps_nothing_of_clients_that_freeze_and_vanish(transport: &'static str) {
    let count = by_form(300, 2000);
    allow_descriptors(3 * count as u64);
    let worker = worker_with(transport, &[("UCX_LOG_LEVEL", "error")]);
    let (listener, calls) = (worker.listen("127.0.0.1:0").unwrap(), worker.calls(ID).unwrap());
    let (address, (clients, replies, answered, timed_out)) =
        (listener.address(), Default::default());
    let mut server = Server { worker, listener, calls, clients, replies, answered, timed_out };
    let regular = regular(transport, address);
    let alone = String::from_utf8(server.hear(&regular)).unwrap();
    let (mut settled, before) = (None, Usage::here());

    // The second wave finds the tables grown, so whatever it leaves behind is a leak.
    for _ in 0..2 {
        let (heap, timed_out) = (heap::live() + shared_memory(), server.timed_out);
        let mut crowds = Vec::new();
        for _ in 0..count / CROWD {
            crowds.push(crowd(transport, address));
            let (crowd, answered) = (crowds.last().unwrap(), server.answered + 2 * CROWD);
            server.hear(crowd);
            crowd.line.meet();
            crowd.stop();
            server.serve(|it| it.answered == answered);
        }
        server.serve(|it| it.replies.is_empty());
        assert_eq!(server.timed_out - timed_out, count);
        let each = || (heap::live() + shared_memory()).saturating_sub(heap) / count;
        server.serve(|_| each() < 24 << 10);
        regular.line.say(b"");
        let crowded = String::from_utf8(server.hear(&regular)).unwrap();
        eprintln!(
            "a call takes {alone} alone and {crowded} beside {count} frozen clients of {} B each",
            each()
        );

        crowds.into_iter().for_each(Process::kill);
        server.serve(|it| it.clients[1..].iter().all(|client| client.failure().is_some()));
        server.clients.truncate(1);
        server.serve(|_| {
            let now = Usage::here();
            now.descriptors <= before.descriptors
                && now.mappings <= before.mappings
                && settled.is_none_or(|it| heap::live() < it + 100 * count)
        });
        settled = Some(heap::live());
    }
}

/// The server takes none of them in time: first it is busy, and then frozen.
fn calls_that_time_out_leave_nothing_at_either_end(transport: &'static str) {
    static DATA: [u8; LONG] = [0; LONG];
    let [client, server] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let (to_server, calls) = (
        client.endpoint(server.address()).unwrap(),
        [&client, &server].map(|it| it.calls(ID).unwrap()),
    );
    let mut connected = to_server.connected().start();
    until(&client, || {
        server.progress();
        connected.is_done()
    });
    for is_frozen in [false, true] {
        let mut levels = Vec::with_capacity(12);
        for _ in 0..12 {
            // Headers this long soon fill a ring or a socket.
            let send = |_| match is_frozen {
                true => to_server.send_active(ID + 1, &DATA[..8000], &DATA[..]),
                false => to_server.send_active(ID, &DATA[..16], &DATA[..]),
            };
            let mut sends = Vec::from_iter(
                (0..500).map(send).map(|it| it.timeout(Duration::from_millis(20)).start()),
            );
            until(&client, || {
                if !is_frozen {
                    server.progress();
                }
                while let Some(send) = sends.pop_if(Request::is_done) {
                    assert_eq!(
                        send.wait().err().map(|it| it.error.kind()),
                        Some(ErrorKind::TimedOut)
                    );
                }
                sends.is_empty()
            });
            while !is_frozen && (server.progress() | client.progress()) {}
            assert!(is_frozen || calls[1].next().now().unwrap().is_none());
            levels.push(heap::live());
        }
        // The outbox is cleared whenever it is full, so it may hold two rounds.
        let slack = if is_frozen { 4 * 8000 * 500 } else { 30_000 };
        assert!(levels[11] < levels[1] + slack, "{levels:?}");
    }
}
