//! What an async service meets: byte streams beside the kernel's sockets, and a claim among idle ones. It prints
//! Markdown tables.
//!
//! Each end is a process with one tokio thread. Arguments that are numbers replace the lengths of the writes.

use std::env;
use std::io::Result;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use ucp::{ByteStream, Context, Settings, Worker};

const SIZES: [usize; 3] = [64, 16 << 10, 1 << 20];
const ROUNDS: usize = 7;
const IDLE: usize = 1600;

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

fn worker(transports: &str) -> Result<Worker> {
    let mut settings = Settings::default();
    settings.set("UCX_TLS", transports)?;
    settings.set("UCX_NET_DEVICES", "lo")?;
    Ok(Context::with_settings(settings)?.worker()?)
}

fn other_end(arguments: [&str; 2]) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("--other-end").args(arguments);
    Ok(command)
}

/// Starts a process that [absorbs](absorb), and returns the stream to it.
async fn open(kind: &str) -> Result<(Box<dyn Stream>, Child)> {
    Ok(match kind {
        "TcpStream" => {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let child = other_end([kind, &listener.local_addr()?.to_string()])?.spawn()?;
            let stream = listener.accept().await?.0;
            stream.set_nodelay(true)?;
            (Box::new(stream), child)
        }
        "UnixStream" => {
            let (ours, theirs) = UnixStream::pair()?;
            (
                Box::new(ours),
                other_end([kind, ""])?.stdin(OwnedFd::from(theirs.into_std()?)).spawn()?,
            )
        }
        transports => {
            let worker = worker(transports)?;
            let listener = worker.listen("127.0.0.1:0")?;
            let child = other_end([kind, &listener.address().to_string()])?.spawn()?;
            (Box::new(ByteStream::new(worker.accept(listener.next().await?)?)), child)
        }
    })
}

async fn join(kind: &str, address: &str) -> Result<Box<dyn Stream>> {
    Ok(match kind {
        "TcpStream" => {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
        "UnixStream" => {
            let stdin = std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned()?;
            Box::new(UnixStream::from_std(stdin.into())?)
        }
        transports => Box::new(ByteStream::new(worker(transports)?.dial(address, b"").await?)),
    })
}

/// Reads batches of writes, and answers each `every` of them with the last one's first byte.
async fn absorb(mut stream: Box<dyn Stream>) -> Result<()> {
    while let Ok(size) = stream.read_u64().await {
        let (count, every) = (stream.read_u64().await?, stream.read_u64().await?);
        let mut room = vec![0; size as usize];
        for index in 1..=count {
            stream.read_exact(&mut room).await?;
            if index % every == 0 {
                stream.write_u8(room[0]).await?;
                stream.flush().await?;
            }
        }
    }
    Ok(())
}

/// The time of each of `count` writes, when `every` of them are answered.
async fn time(stream: &mut dyn Stream, size: usize, count: u64, every: u64) -> Result<Duration> {
    let mut bytes = vec![1; size];
    stream.write_all(&[size as u64, count, every].map(u64::to_be_bytes).concat()).await?;
    let start = Instant::now();
    for index in 1..=count {
        bytes[0] = index as u8;
        stream.write_all(&bytes).await?;
        if index % every == 0 {
            stream.flush().await?;
            assert_eq!(stream.read_u8().await?, bytes[0]);
        }
    }
    Ok(start.elapsed() / count as u32)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The two kinds take turns, because cores move closer together and further apart as a run goes on.
async fn compare(place: &str, kinds: [&str; 2]) -> Result<()> {
    let mut ends = [open(kinds[0]).await?, open(kinds[1]).await?];
    let given = Vec::from_iter(env::args().flat_map(|it| it.parse()));
    let sizes = if given.is_empty() { &SIZES[..] } else { &given };
    for (size, is_answered) in
        [false, true].into_iter().flat_map(|it| sizes.iter().map(move |&size| (size, it)))
    {
        let count = ((256 << 20) / size as u64).min(if is_answered { 3000 } else { 50_000 });
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for ((stream, _), times) in ends.iter_mut().zip(&mut times) {
                times.push(time(stream, size, count, if is_answered { 1 } else { count }).await?);
            }
        }
        let [ours, theirs] = times.map(median);
        let (manner, ratio) =
            (if is_answered { "each answered" } else { "one way" }, theirs.div_duration_f64(ours));
        println!("| {place} | {size} B, {manner} | {ours:.2?} | {theirs:.2?} | {ratio:.2} |");
    }
    for (mut stream, mut child) in ends {
        stream.shutdown().await?;
        assert!(child.wait()?.success());
    }
    Ok(())
}

/// The time of a message from one task to another's claim, while `idle` other connections wait in one too.
async fn claim_among(idle: usize) -> Result<Duration> {
    let (server, client) = (worker("all")?, worker("all")?);
    let (listener, mut clients) = (server.listen("127.0.0.1:0")?, Vec::new());
    for _ in 0..=idle {
        let to_server = client.connect(listener.address(), b"")?;
        let to_client = server.accept(listener.next().await?)?;
        to_server.connected().await?;
        clients.push(to_server);
        tokio::spawn(async move {
            while to_client.claim(1).await.is_ok() && to_client.send(1, ()).await.is_ok() {}
        });
    }
    // Until then the new connections count as busy.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut times = Vec::new();
    for _ in 0..20_000 {
        let start = Instant::now();
        clients[idle].send(1, ()).await?;
        clients[idle].claim(1).await?;
        times.push(start.elapsed() / 2);
    }
    Ok(median(times))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let [_, flag, kind, address] = &Vec::from_iter(env::args())[..]
        && flag == "--other-end"
    {
        return absorb(join(kind, address).await?).await;
    }
    println!("| Against | Writes | `ByteStream` | The socket | Ratio |\n|---|---|---|---|---|");
    compare("`TcpStream`, over TCP", ["tcp", "TcpStream"]).await?;
    compare("`UnixStream`, on one host", ["all", "UnixStream"]).await?;
    ucs::os::allow_descriptors(1 << 16)?;
    println!("\n| Idle connections that wait in a claim | A message to another claim |\n|---|---|");
    for idle in [0, IDLE] {
        println!("| {idle} | {:.2?} |", claim_among(idle).await?);
    }
    Ok(())
}
