//! The safe interface: its buffers, its handles and its waiting. The protocols below it have their own
//! suite.

mod abandon;
mod allocation;
mod calls;
mod connections;
mod devices;
mod endpoints;
mod extending;
mod memory;
mod messages;
mod one_sided;
mod parting;
#[cfg(feature = "tokio")]
mod tokio;
mod waiting;

use ucp::{Context, Endpoint, ErrorKind, Settings, Worker};

/// Long enough to stay with its sender until it is received.
const LONG: usize = 1 << 20;

struct Pair {
    alice: Worker,
    bob: Worker,
    to_bob: Endpoint,
    to_alice: Endpoint,
}

fn context(transport: &str) -> Context {
    let mut settings = Settings::default();
    settings.set("UCX_TLS", &format!("{transport},self")).unwrap();
    settings.set("UCX_NET_DEVICES", "lo").unwrap();
    Context::with_settings(settings).unwrap()
}

/// Two connected workers, each of a context of its own.
fn pair(transport: &str) -> Pair {
    let [alice, bob] = [(); 2].map(|()| context(transport).worker().unwrap());
    let to_bob = alice.endpoint(bob.address()).unwrap();
    let to_alice = bob.endpoint(alice.address()).unwrap();
    to_bob.send(0, ()).wait().unwrap();
    to_alice.receive(0, ()).wait().unwrap();
    Pair { alice, bob, to_bob, to_alice }
}

fn pairs() -> impl Iterator<Item = Pair> {
    ["shm", "tcp"].into_iter().map(pair)
}

/// A worker that moves only when it is called.
fn unserved() -> ucp::Result<Worker> {
    unserved_with("tcp", &[])
}

fn unserved_with(transport: &str, own: &[(&str, &str)]) -> ucp::Result<Worker> {
    let mut settings = context(transport).settings().clone();
    for (name, value) in [("UCR_SERVICE_THREAD", "n")].iter().chain(own) {
        settings.set(name, value)?;
    }
    Context::with_settings(settings)?.worker()
}

/// An endpoint between two such workers that has carried a message.
fn connect(from: &Worker, to: &Worker) -> ucp::Result<Endpoint> {
    let endpoint = from.endpoint(to.address())?;
    let (mut send, mut receive) = (endpoint.send(0, ()).start(), to.receive(0, ()).start());
    until([from, to], || send.is_done() & receive.is_done());
    Ok(endpoint)
}

#[track_caller]
fn until(workers: [&Worker; 2], mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed().as_secs() < 60, "it hangs");
        workers.iter().for_each(|worker| _ = worker.progress());
    }
}

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

#[track_caller]
fn kind<T>(result: Result<T, impl Into<ucp::Error>>) -> ErrorKind {
    result.err().expect("it should have failed").into().kind()
}
