//! A server with a task for each client, which adds up whatever numbers that client sends.
//!
//! Run it with `cargo run -p ucr-ucp --features tokio --example async_server`.

use std::net::SocketAddr;

use tokio::task::JoinSet;
use ucp::{Context, Endpoint, ErrorKind, Listener, Result, Worker};

const NUMBERS: u64 = 1;
const SUM: u64 = 2;
const CLIENTS: u64 = 50;

async fn serve(worker: Worker, listener: Listener) -> Result<()> {
    loop {
        let client = worker.accept(listener.next().await?)?;
        tokio::spawn(async move {
            match answer(&client).await {
                Err(error) if error.kind() != ErrorKind::Closed => eprintln!("{error}"),
                _ => {}
            }
        });
    }
}

/// Answers one client until it leaves.
async fn answer(client: &Endpoint) -> Result<()> {
    loop {
        let message = client.claim(NUMBERS).await?;
        let count = message.envelope().len / size_of::<u64>();
        let (numbers, _) = message.receive(vec![0u64; count]).await?;
        client.send(SUM, vec![numbers.iter().sum::<u64>()]).await?;
    }
}

async fn call(worker: Worker, address: SocketAddr, count: u64) -> Result<()> {
    let server = worker.connect(address, b"")?;
    server.send(NUMBERS, Vec::from_iter(1..=count)).await?;
    let (sum, _) = server.receive(SUM, vec![0u64]).await?;
    assert_eq!(sum, [count * (count + 1) / 2]);
    Ok(server.close().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::new()?;
    let (server, caller) = (context.worker()?, context.worker()?);
    let listener = server.listen("127.0.0.1:0")?;
    let address = listener.address();
    tokio::spawn(serve(server, listener));

    let calls = (0..CLIENTS).map(|client| call(caller.clone(), address, client * 1000));
    JoinSet::from_iter(calls).join_all().await.into_iter().collect::<Result<()>>()?;
    println!("{address} answered {CLIENTS} clients");
    Ok(())
}
