//! What peers, endpoints and threads cost one worker. It prints a Markdown table.
//!
//! The peers are workers of a child process, so only this side's share is in the figures.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ucp::{Address, Context, Endpoint, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const IDLE_PEERS: usize = 256;
const UNUSED_ENDPOINTS: usize = 100_000;
/// Longer than a connection keeps the memory of its last burst.
const SETTLE: Duration = Duration::from_secs(3);
const ROUNDS: u32 = 20_000;

fn main() -> Result<()> {
    ucs::os::allow_descriptors(1 << 16)?;
    if let [_, flag, hub, loner] = &Vec::from_iter(env::args())[..]
        && flag == "--peers-of"
    {
        return be_peers([decode(hub)?, decode(loner)?]);
    }
    println!("| What | Measured |\n|---|---|");
    let start = Instant::now();
    let context = Context::new()?;
    let hub = context.worker()?;
    println!("| Making a context and a worker | {:.2?} |", start.elapsed());
    idle_peers(&hub, &context.worker()?)?;
    threads(&context)?;
    unused_endpoints(&context, &hub)
}

fn encode(address: &Address) -> String {
    address.to_bytes().iter().map(|byte| format!("{byte} ")).collect()
}

fn decode(text: &str) -> Result<Address> {
    let bytes: std::result::Result<Vec<u8>, _> = text.split_whitespace().map(str::parse).collect();
    Ok(Address::from_bytes(&bytes?)?)
}

/// Prints each worker's address. The first echoes to the hub that a word names, until it is sent nothing.
fn be_peers(hubs: [Address; 2]) -> Result<()> {
    let context = Context::new()?;
    let workers: Vec<_> = (0..=IDLE_PEERS).map(|_| context.worker()).collect::<ucp::Result<_>>()?;
    for worker in &workers {
        writeln!(std::io::stdout(), "{}", encode(worker.address()))?;
    }
    let (hubs, mut word) =
        ([workers[0].endpoint(&hubs[0])?, workers[0].endpoint(&hubs[1])?], [0u64]);
    while workers[0].receive(0, &mut word).wait()?.len > 0 {
        hubs[word[0] as usize % 2].send(0, &word).wait()?;
    }
    Ok(())
}

/// The one-way time of a batch, from the hub with this `number`.
fn latency(number: u64, worker: &Worker, peer: &Endpoint) -> Result<Duration> {
    let start = Instant::now();
    for round in 0..ROUNDS {
        let (sent, mut word) = ([2 * u64::from(round) + number], [0u64]);
        peer.send(0, &sent).wait()?;
        worker.receive(0, &mut word).wait()?;
        assert_eq!(word, sent);
    }
    Ok(start.elapsed() / (2 * ROUNDS))
}

/// The number that follows `name` in one of the kernel's lists.
fn field(file: &str, name: &str) -> Result<usize> {
    let text = fs::read_to_string(file)?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)).ok_or("no such field")?;
    Ok(line.split_whitespace().next().ok_or("no value")?.parse()?)
}

fn resident() -> Result<usize> {
    Ok(1024 * field("/proc/self/smaps_rollup", "Rss:")?)
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the structure is live.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// `hub` gets idle peers, and `loner` does not.
fn idle_peers(hub: &Worker, loner: &Worker) -> Result<()> {
    let mut child = Command::new(env::current_exe()?)
        .args(["--peers-of", &encode(hub.address()), &encode(loner.address())])
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
    let addresses: Vec<_> =
        lines.take(1 + IDLE_PEERS).map(|line| decode(&line?)).collect::<Result<_>>()?;
    let (partner, only_partner) = (hub.endpoint(&addresses[0])?, loner.endpoint(&addresses[0])?);
    let both = || Result::Ok((latency(0, hub, &partner)?, latency(1, loner, &only_partner)?));
    both()?;
    let descriptors = || fs::read_dir("/proc/self/fd").map(Iterator::count);
    thread::sleep(SETTLE);
    let before = (resident()?, descriptors()?);

    let (start, mut others) = (Instant::now(), Vec::new());
    for address in &addresses[1..] {
        let peer = hub.endpoint(address)?;
        peer.send(1, &[0u8; 4000]).wait()?;
        others.push(peer);
    }
    let each = start.elapsed() / IDLE_PEERS as u32;
    println!("| A first message to a peer that is outside the library | {each:.0?} |");
    thread::sleep(SETTLE);
    let memory = (resident()? - before.0) as f64 / 1024.0 / IDLE_PEERS as f64;
    let open = (descriptors()? - before.1) as f64 / IDLE_PEERS as f64;
    println!(
        "| Each of {IDLE_PEERS} idle peers | {memory:.1} KiB resident, {open:.2} descriptors |"
    );
    // Alternated, because cores move closer together and further apart as a run goes on.
    let mut pairs: Vec<_> = (0..31).map(|_| both()).collect::<Result<_>>()?;
    let ratio = |&(crowded, alone): &(Duration, Duration)| crowded.div_duration_f64(alone);
    pairs.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    let median @ (crowded, alone) = pairs[pairs.len() / 2];
    let ratio = ratio(&median);
    println!(
        "| 8 B ping-pong among those peers, and alone | {crowded:?}, {alone:?}: {ratio:.2} times |"
    );

    thread::sleep(SETTLE);
    let start = processor_time();
    assert!(hub.receive(2, ()).timeout(SETTLE).wait().is_err());
    println!("| Processor time to sleep for {SETTLE:?} | {:.0?} |", processor_time() - start);
    partner.send(0, ()).wait()?;
    child.wait()?.success().then_some(()).ok_or("the peers failed".into())
}

/// Each thread sends short messages to itself, on the worker that `worker` gives it.
fn rate(count: usize, worker: impl Fn() -> ucp::Result<Worker> + Sync) -> Result<f64> {
    let (start, messages) = (Instant::now(), 100 * ROUNDS);
    let run = |tag: u64| -> ucp::Result<()> {
        let worker = worker()?;
        let myself = worker.endpoint(worker.address())?;
        (0..messages).try_for_each(|_| {
            myself.send(tag, &[tag]).wait()?;
            worker.receive(tag, &mut [0u64]).wait().map(drop)
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count as u64).map(|tag| scope.spawn(move || run(tag))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })?;
    Ok(count as f64 * f64::from(messages) / start.elapsed().as_secs_f64() / 1e6)
}

fn threads(context: &Context) -> Result<()> {
    let (cores, shared) = (thread::available_parallelism()?.get(), context.worker()?);
    let (one, own) = (rate(1, || context.worker())?, rate(cores, || context.worker())?);
    let sharing = rate(cores, || Ok(shared.clone()))?;
    println!("| Messages to self: one thread | {one:.1} M/s |");
    println!("| The same: {cores} threads with a worker each | {own:.1} M/s |");
    println!("| The same: {cores} threads that share a worker | {sharing:.1} M/s |");
    Ok(())
}

fn unused_endpoints(context: &Context, hub: &Worker) -> Result<()> {
    let address = |_| context.worker().map(|worker| worker.address().clone());
    let addresses: Vec<_> = (0..UNUSED_ENDPOINTS).map(address).collect::<ucp::Result<_>>()?;
    let (before, start) = (resident()?, Instant::now());
    let endpoints: Vec<_> =
        addresses.iter().map(|address| hub.endpoint(address)).collect::<ucp::Result<_>>()?;
    let (time, count) = (start.elapsed() / UNUSED_ENDPOINTS as u32, endpoints.len());
    let memory = (resident()? - before) / count;
    println!("| Each of {count} endpoints that are never used | {memory} B, {time:?} |");
    Ok(())
}
