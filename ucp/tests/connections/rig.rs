//! Workers on loopback, operations as values, and peers in other processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucp::raw::{Completion, Data, EndpointId, Match, Outcome, Started};
use ucp::{Address, Context, Error, Settings, Span, Worker};

pub const TRANSPORTS: [&str; 2] = ["shm,cma", "tcp"];
/// Longer than any eager message.
pub const LONG: usize = 3 << 20;

pub fn context(transports: &str, more: &[(&str, &str)]) -> Context {
    let mut settings = Settings::default();
    for (name, value) in [("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")].iter().chain(more) {
        settings.set(name, value).unwrap();
    }
    Context::with_settings(settings).unwrap()
}

pub fn worker(transports: &str) -> Worker {
    context(transports, &[]).worker().unwrap()
}

pub fn endpoint(from: &Worker, to: &Address) -> EndpointId {
    from.enter().endpoint(to).unwrap()
}

/// Progresses the workers until `done`. Only a hang reaches the deadline.
pub fn until(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "it hangs");
        workers.iter().for_each(|worker| _ = worker.progress());
    }
}

struct Slot {
    outcome: Mutex<Option<Outcome>>,
    buffer: Mutex<Vec<u8>>,
}

/// An operation, which keeps its buffer until it is over.
pub struct Op(Arc<Slot>);

impl Op {
    pub fn start(
        buffer: Vec<u8>,
        start: impl FnOnce(Data, &dyn Fn() -> Option<Completion>) -> Started,
    ) -> Self {
        unsafe fn notify(slot: *mut (), outcome: Outcome) {
            // SAFETY: the pointer came from `Arc::into_raw`, and completions run once.
            let slot = unsafe { Arc::from_raw(slot.cast::<Slot>()) };
            assert!(slot.outcome.lock().unwrap().replace(outcome).is_none());
        }
        let slot = Arc::new(Slot { outcome: Mutex::default(), buffer: Mutex::new(buffer) });
        let data = Data::host(Span::from(&mut slot.buffer.lock().unwrap()[..]));
        let count = || Arc::into_raw(slot.clone()).cast_mut().cast();
        // SAFETY: each completion has a count of its own on the slot.
        let completion = || Some(unsafe { Completion::new(notify, count()) });
        if let Started::Done(outcome) = start(data, &completion) {
            *slot.outcome.lock().unwrap() = Some(outcome);
        }
        Self(slot)
    }

    pub fn is_over(&self) -> bool {
        self.0.outcome.lock().unwrap().is_some()
    }

    /// The bytes that it received.
    pub fn wait(self, workers: &[&Worker]) -> Result<Vec<u8>, Error> {
        until(workers, || self.is_over());
        let Outcome { result, len, .. } = self.0.outcome.lock().unwrap().take().unwrap();
        result.map(|()| self.0.buffer.lock().unwrap()[..len].to_vec())
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64).map(|index| (index % 251 + seed) as u8).collect()
}

pub fn send(worker: &Worker, peer: EndpointId, tag: u64, len: usize) -> Op {
    // SAFETY: the operation keeps its buffer.
    Op::start(pattern(tag, len), |data, done| unsafe {
        worker.enter().send(peer, tag, data, false, done)
    })
}

pub fn receive(worker: &Worker, peer: Option<EndpointId>, tag: u64, len: usize) -> Op {
    // SAFETY: the operation keeps its buffer.
    Op::start(vec![0; len], |data, done| unsafe {
        worker.enter().receive(Match { tag, mask: !0, peer }, data, done)
    })
}

pub fn close(worker: &Worker, peer: EndpointId) -> Op {
    Op::start(Vec::new(), |_, done| worker.enter().close(peer, done))
}

pub fn watch(worker: &Worker, peer: EndpointId) -> Op {
    Op::start(Vec::new(), |_, done| worker.enter().watch(peer, done))
}

/// Sends one message, and checks that it arrives.
pub fn deliver(from: &Worker, peer: EndpointId, to: &Worker, tag: u64, len: usize) {
    let (sent, received) = (send(from, peer, tag, len), receive(to, None, tag, len));
    assert!(received.wait(&[from, to]).unwrap() == pattern(tag, len));
    sent.wait(&[from, to]).unwrap();
}

/// A process with a worker that leaves everything to its service thread. It is killed on drop.
pub struct Child {
    process: std::process::Child,
    pub address: Address,
}

impl Child {
    pub fn start(transports: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "rig::a_worker_prints_an_address_that_reads_back", "--nocapture"])
            .env("UCR_TEST_CHILD", transports);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines =
            BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let bytes = lines.find_map(|line| Some(line.split_once("address ")?.1.to_owned())).unwrap();
        let bytes: Vec<u8> = bytes.split(',').map(|byte| byte.parse().unwrap()).collect();
        Self { process, address: Address::from_bytes(&bytes).unwrap() }
    }

    /// Stops it, and returns once all its threads have stopped.
    pub fn stop(&self) {
        assert!(
            Command::new("sh")
                .args(["-c", "kill -STOP $0", &self.process.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        until(&[], || {
            let mut threads =
                std::fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
            threads.all(|thread| {
                std::fs::read_to_string(thread.unwrap().path().join("status"))
                    .unwrap()
                    .contains("T (stopped)")
            })
        });
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// It is also the body of a [`Child`].
#[test]
fn a_worker_prints_an_address_that_reads_back() {
    let transports = std::env::var("UCR_TEST_CHILD");
    let worker = worker(transports.as_deref().unwrap_or("all"));
    let bytes = worker.address().to_bytes();
    assert_eq!(Address::from_bytes(&bytes).unwrap(), *worker.address());
    println!("address {}", bytes.iter().map(u8::to_string).collect::<Vec<_>>().join(","));
    if transports.is_ok() {
        std::io::stdin().read_line(&mut String::new()).unwrap();
    }
}
