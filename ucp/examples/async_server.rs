//! A server that adds up numbers, and clients that call it with a deadline.
//!
//! Run it with `cargo run -p ucr-ucp --features tokio --example async_server`.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use ucp::{Call, Calls, Context, Listener, Result, Worker};

const SUM: u16 = 1;
const CLIENTS: u64 = 50;

/// Lets each client in, and keeps its endpoint until it leaves.
async fn admit(worker: Worker, listener: Listener) -> Result<()> {
    loop {
        let client = worker.accept(listener.next().await?)?;
        tokio::spawn(async move { client.watch().await });
    }
}

async fn serve(calls: Calls) -> Result<()> {
    loop {
        let call = calls.next().await?;
        tokio::spawn(async { answer(call).await.inspect_err(|error| eprintln!("{error}")) });
    }
}

/// Both steps time out when the caller does, so one that freezes holds nothing here for long.
async fn answer(Call { data, caller }: Call) -> Result<()> {
    let count = data.envelope().len / size_of::<u64>();
    let (numbers, _) = data.receive(vec![0u64; count]).await?;
    caller.reply(vec![numbers.iter().sum::<u64>()]).await?;
    Ok(())
}

async fn call(worker: Worker, calls: Calls, address: SocketAddr, count: u64) -> Result<()> {
    let server = worker.dial(address, b"").await?;
    let reply = calls.call(&server, Vec::from_iter(1..=count), Duration::from_secs(30)).await?;
    let (sum, _) = reply.receive(vec![0u64]).await?;
    assert_eq!(sum, [count * (count + 1) / 2]);
    Ok(server.close().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::new()?;
    let (server, client) = (context.worker()?, context.worker()?);
    let listener = server.listen("127.0.0.1:0")?;
    let address = listener.address();
    tokio::spawn(serve(server.calls(SUM)?));
    tokio::spawn(admit(server, listener));

    let calls = client.calls(SUM)?;
    let all = (0..CLIENTS).map(|index| call(client.clone(), calls.clone(), address, index * 1000));
    JoinSet::from_iter(all).join_all().await.into_iter().collect::<Result<()>>()?;
    println!("{address} answered {CLIENTS} clients");
    Ok(())
}
