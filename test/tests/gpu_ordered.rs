//! Stream-ordered messages between two processes, through the safe API.
//!
//! No case progresses its worker while a stream waits: that is left to UCR's own thread.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use ucp::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut, result};
use ucp::{Address, Context, Endpoint, Envelope, ErrorKind, Request, StreamGroup};
use uct::Transport;

/// A rank's case and number.
const ROLE: &str = "UCR_TEST_GPU_ROLE";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);
const LARGE: usize = (3 << 20) + 5;

type Case = (&'static str, fn(Rank));

macro_rules! cases {
    ($($case:ident),+ $(,)?) => { &[$((stringify!($case), $case)),+] };
}

const CASES: &[Case] = cases![
    opposing_exchanges_finish_while_the_caller_synchronises,
    buffers_may_be_freed_on_the_stream_straight_after_the_call,
    many_large_exchanges_finish_while_the_caller_frees_memory,
    messages_match_in_the_order_of_the_calls,
    an_ordinary_transfer_follows_the_stream_of_its_slice,
    failure_and_cancellation_let_the_stream_go_on,
    the_death_of_the_peer_lets_the_stream_go_on,
    closing_the_worker_lets_the_stream_go_on,
];

const VARIANTS: [(&str, [(&str, &str); 2]); 4] = [
    ("ipc", [("UCX_TLS", "all"), ("CUDA_DEVICE_MAX_CONNECTIONS", "8")]),
    ("ipc_one_queue", [("UCX_TLS", "all"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")]),
    ("tcp", [("UCX_TLS", "tcp,cuda_copy"), ("CUDA_DEVICE_MAX_CONNECTIONS", "8")]),
    ("tcp_one_queue", [("UCX_TLS", "tcp,cuda_copy"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")]),
];

struct Rank {
    number: u8,
    peer: Endpoint,
    stream: Arc<CudaStream>,
    /// Joins the two ranks, beside UCR.
    socket: UnixStream,
}

impl Rank {
    fn join(number: u8) -> Self {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let worker = Context::new().unwrap().worker().unwrap();
        let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        socket.write_all(&worker.address().to_bytes()).unwrap();
        let mut address = vec![0; Address::PREFIX];
        socket.read_exact(&mut address).unwrap();
        address.resize(Address::length(address[..].try_into().unwrap()).unwrap(), 0);
        socket.read_exact(&mut address[Address::PREFIX..]).unwrap();
        let peer = worker.endpoint(&Address::from_bytes(&address).unwrap()).unwrap();
        // Connections open on first use.
        peer.send(0, ()).wait().unwrap();
        peer.receive(0, ()).wait().unwrap();
        Self { number, peer, stream, socket }
    }

    fn barrier(&self) {
        (&self.socket).write_all(&[0]).unwrap();
        (&self.socket).read_exact(&mut [0]).unwrap();
    }

    fn zeros(&self, len: usize) -> CudaSlice<u8> {
        self.stream.alloc_zeros(len).unwrap()
    }

    /// Queues a fill.
    fn fill(&self, slice: &mut CudaSlice<u8>, value: u8) {
        let len = slice.len();
        let (address, _use) = slice.device_ptr_mut(&self.stream);
        // SAFETY: the slice has `len` bytes, and is ordered on the stream.
        unsafe { result::memset_d8_async(address, value, len, self.stream.cu_stream()) }.unwrap();
    }

    fn read(&self, slice: &CudaSlice<u8>) -> Vec<u8> {
        self.stream.synchronize().unwrap();
        self.stream.clone_dtoh(slice).unwrap()
    }

    fn queue_receive(&self, tag: u64, slice: &mut CudaSlice<u8>) -> Request<(), Envelope> {
        StreamGroup::new(&self.stream).receive(&self.peer, tag, slice).start().unwrap().remove(0)
    }

    fn queue_send(&self, tag: u64, slice: &CudaSlice<u8>) -> Request<(), Envelope> {
        StreamGroup::new(&self.stream).send(&self.peer, tag, slice).start().unwrap().remove(0)
    }
}

fn failure(request: Request<(), Envelope>) -> Option<ErrorKind> {
    request.wait().err().map(|failed| ucp::Error::from(failed).kind())
}

fn opposing_exchanges_finish_while_the_caller_synchronises(rank: Rank) {
    const ROUNDS: u8 = 20;
    let value = |round: u8, number: u8| 1 + 2 * round + number;
    for len in [8, LARGE] {
        let (mut from, mut to, mut requests) = (rank.zeros(len), rank.zeros(len), Vec::new());
        let mut history: Vec<_> = (0..ROUNDS).map(|_| rank.zeros(len)).collect();
        for (round, kept) in (0..).zip(&mut history) {
            rank.fill(&mut from, value(round, rank.number));
            let group = StreamGroup::new(&rank.stream).send(&rank.peer, 1, &from);
            requests.extend(group.receive(&rank.peer, 1, &mut to).start().unwrap());
            rank.stream.memcpy_dtod(&to, kept).unwrap();
        }
        rank.stream.context().synchronize().unwrap();
        for (round, kept) in (0..).zip(&history) {
            assert!(rank.read(kept) == vec![value(round, 1 - rank.number); len], "round {round}");
        }
        requests.into_iter().for_each(|request| assert_eq!(failure(request), None));
    }
    rank.barrier();
}

fn buffers_may_be_freed_on_the_stream_straight_after_the_call(rank: Rank) {
    // Each round is likely to get the addresses of the last, for a shorter allocation.
    let lengths = [LARGE, LARGE / 3, 8];
    let (mut kept, mut requests) = (lengths.map(|len| rank.zeros(len)), Vec::new());
    // Nothing moves until the peer has queued all of its rounds too.
    let mut go = rank.zeros(1);
    requests.push(rank.queue_receive(2, &mut go));
    for (value, kept) in (1..).zip(&mut kept) {
        let (mut from, mut to) = (rank.zeros(kept.len()), rank.zeros(kept.len()));
        rank.fill(&mut from, 10 * value + rank.number);
        let group = StreamGroup::new(&rank.stream).send(&rank.peer, 1, &from);
        requests.extend(group.receive(&rank.peer, 1, &mut to).start().unwrap());
        rank.stream.memcpy_dtod(&to, kept).unwrap();
    }
    rank.barrier();
    rank.peer.send(2, &[1u8][..]).wait().unwrap();
    rank.stream.synchronize().unwrap();
    requests.into_iter().for_each(|request| assert_eq!(failure(request), None));
    for (value, kept) in (1..).zip(&kept) {
        assert!(rank.read(kept) == vec![10 * value + 1 - rank.number; kept.len()], "round {value}");
    }
    rank.barrier();
}

/// Through the host they need more staging at once than UCR keeps pinned.
fn many_large_exchanges_finish_while_the_caller_frees_memory(rank: Rank) {
    const COUNT: u8 = 6;
    let value = |index: u8, number: u8| 1 + 2 * index + number;
    // SAFETY: the context is current, and each slice takes over a new allocation of its length.
    let plain =
        |len| unsafe { rank.stream.upgrade_device_ptr(result::malloc_sync(len).unwrap(), len) };
    // SAFETY: the allocation came from `plain`, and nothing else has it.
    let free = |slice: CudaSlice<u8>| unsafe { result::free_sync(slice.leak()) }.unwrap();
    let [mut from, mut to]: [Vec<_>; 2] =
        [(); 2].map(|()| (0..COUNT).map(|_| plain(LARGE)).collect());
    (0..).zip(&mut from).for_each(|(index, from)| rank.fill(from, value(index, rank.number)));
    // Nothing moves until both ranks are inside the driver.
    let (unused, mut go) = (plain(8), rank.zeros(1));
    let mut requests = vec![rank.queue_receive(2, &mut go)];
    let mut group = StreamGroup::new(&rank.stream);
    for (from, to) in from.iter().zip(&mut to) {
        group = group.send(&rank.peer, 1, from).receive(&rank.peer, 1, to);
    }
    requests.extend(group.start().unwrap());
    rank.barrier();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            rank.peer.send(2, &[1u8][..]).wait().unwrap();
        });
        free(unused);
    });
    requests.into_iter().for_each(|request| assert_eq!(failure(request), None));
    for (index, to) in (0..).zip(&to) {
        assert!(rank.read(to) == vec![value(index, 1 - rank.number); LARGE], "message {index}");
    }
    rank.barrier();
    from.into_iter().chain(to).for_each(free);
}

fn messages_match_in_the_order_of_the_calls(rank: Rank) {
    let mut slice = rank.zeros(8);
    if rank.number == 0 {
        // The first send passes on what the peer will only send after the second has been posted.
        let queued = [rank.queue_receive(2, &mut slice), rank.queue_send(1, &slice)];
        let second = rank.peer.send(1, vec![2u8; 8]).start();
        rank.barrier();
        rank.stream.synchronize().unwrap();
        assert_eq!(queued.map(failure), [None, None]);
        assert!(second.wait().is_ok());
    } else {
        rank.barrier();
        rank.peer.send(2, &[1u8; 8][..]).wait().unwrap();
        for expected in [1, 2] {
            let mut bytes = [0u8; 8];
            rank.peer.receive(1, &mut bytes[..]).wait().unwrap();
            assert_eq!(bytes, [expected; 8]);
        }
    }
    rank.barrier();
}

fn an_ordinary_transfer_follows_the_stream_of_its_slice(rank: Rank) {
    let mut slice = rank.zeros(LARGE);
    for value in 1..4 {
        if rank.number == value % 2 {
            rank.fill(&mut slice, value);
            rank.peer.send(1, &slice).wait().unwrap();
        } else {
            rank.fill(&mut slice, 0xff);
            rank.peer.receive(1, &mut slice).wait().unwrap();
            assert!(rank.read(&slice) == vec![value; LARGE]);
        }
    }
    rank.barrier();
}

fn failure_and_cancellation_let_the_stream_go_on(rank: Rank) {
    let (mut short, long) = (rank.zeros(8), rank.zeros(100));
    let unmatched = rank.queue_receive(7, &mut short);
    unmatched.cancel();
    rank.stream.synchronize().unwrap();
    assert_eq!(failure(unmatched), Some(ErrorKind::Cancelled));

    let group = StreamGroup::new(&rank.stream).receive(&rank.peer, 1, &mut short);
    let mut requests = group.send(&rank.peer, 1, &long).start().unwrap();
    rank.stream.synchronize().unwrap();
    assert_eq!(failure(requests.remove(0)), Some(ErrorKind::Truncated));
    rank.barrier();
}

fn the_death_of_the_peer_lets_the_stream_go_on(rank: Rank) {
    if rank.number == 1 {
        rank.barrier();
        std::process::exit(0);
    }
    let mut slice = rank.zeros(8);
    let queued = [rank.queue_send(1, &slice), rank.queue_receive(1, &mut slice)];
    rank.barrier();
    rank.stream.synchronize().unwrap();
    assert_eq!(queued.map(failure), [Some(ErrorKind::PeerLost); 2]);
}

fn closing_the_worker_lets_the_stream_go_on(rank: Rank) {
    let mut slice = rank.zeros(8);
    let group = StreamGroup::new(&rank.stream).receive_any(rank.peer.worker(), 1, &mut slice);
    drop(group.start().unwrap());
    rank.barrier();
    drop(rank.peer);
    rank.stream.synchronize().unwrap();
}

fn run_ranks(case: &str, variables: [(&str, &str); 2]) -> Result<Completion, Failed> {
    let found = ucr_cuda::CudaCopy::new(&Default::default()).and_then(|cuda| cuda.describe());
    if let Err(reason) = found {
        return Ok(Completion::ignored_with(reason.to_string()));
    }
    let (mut ranks, mut complaints) = (Vec::new(), String::new());
    for (number, socket) in <[_; 2]>::from(UnixStream::pair()?).into_iter().enumerate() {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(ROLE, format!("{case} {number}")).env("UCX_NET_DEVICES", "lo").envs(variables);
        ranks.push(command.stdin(OwnedFd::from(socket)).stderr(Stdio::piped()).spawn()?);
    }
    for (number, rank) in ranks.into_iter().enumerate() {
        let output = rank.wait_with_output()?;
        if !output.status.success() {
            let text = String::from_utf8_lossy(&output.stderr);
            complaints += &format!("rank {number}: {}\n{text}", output.status);
        }
    }
    if complaints.is_empty() { Ok(Completion::Completed) } else { Err(complaints.into()) }
}

fn main() -> ExitCode {
    if let Ok(role) = std::env::var(ROLE) {
        std::thread::spawn(|| {
            std::thread::sleep(PATIENCE);
            eprintln!("it hangs");
            std::process::abort();
        });
        let (wanted, number) = role.split_once(' ').unwrap();
        let (_, case) = CASES.iter().find(|(name, _)| *name == wanted).unwrap();
        case(Rank::join(number.parse().unwrap()));
        return ExitCode::SUCCESS;
    }
    let trials = CASES.iter().flat_map(|&(case, _)| {
        VARIANTS.map(|(variant, variables)| {
            let name = format!("gpu_ordered::{case}::{variant}");
            Trial::ignorable_test(name, move || run_ranks(case, variables))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
