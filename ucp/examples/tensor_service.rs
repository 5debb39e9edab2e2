//! An async service that hands a GPU tensor to clients that come and go, some before they take it.
//!
//! Run it with `cargo run -p ucr-ucp --features tokio --example tensor_service`.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::task::JoinSet;
use ucp::cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};
use ucp::{Context, Listener, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TENSOR: u64 = 1;
const WEIGHTS: usize = 1 << 18;
const CLIENTS: usize = 12;

fn weights() -> Vec<f32> {
    (0..WEIGHTS).map(|index| index as f32).collect()
}

async fn serve(worker: Worker, listener: Listener, tensor: Arc<CudaSlice<f32>>) -> Result<()> {
    loop {
        // A client that leaves fails its own accept or send, and nothing else.
        let Ok(client) = worker.accept(listener.next().await?) else { continue };
        let tensor = tensor.clone();
        tokio::spawn(async move { client.send(TENSOR, tensor).await.map(drop) });
    }
}

async fn visit(
    context: Context,
    at: SocketAddr,
    stream: Arc<CudaStream>,
    stay: bool,
) -> Result<()> {
    let server = context.worker()?.connect(at, b"")?;
    let count = server.probe(TENSOR).await?.len / size_of::<f32>();
    if stay {
        let (tensor, _) = server.receive(TENSOR, stream.alloc_zeros::<f32>(count)?).await?;
        assert!(stream.clone_dtoh(&tensor)? == weights());
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    // SAFETY: it only tries to load the driver.
    let gpu = unsafe { sys::is_culib_present() }.then(|| CudaContext::new(0).ok()).flatten();
    let Some(gpu) = gpu else {
        println!("skipped: there is no CUDA driver, or no GPU");
        return Ok(());
    };
    let context = Context::new()?;
    let (server, tensor) = (context.worker()?, gpu.new_stream()?.clone_htod(&weights())?);
    let listener = server.listen("127.0.0.1:0")?;
    let address = listener.address();
    tokio::spawn(serve(server, listener, Arc::new(tensor)));

    let mut visits = JoinSet::new();
    for client in 0..CLIENTS {
        visits.spawn(visit(context.clone(), address, gpu.new_stream()?, client % 3 > 0));
    }
    visits.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("served {CLIENTS} clients, of which a third left early");
    Ok(())
}
