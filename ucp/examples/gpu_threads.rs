//! GPU buffers that are allocated on one thread and moved by others, which have no CUDA context, and
//! then exchanged in the order of their streams.

use std::error::Error;
use std::thread;

use ucp::cudarc::driver::{CudaContext, sys};
use ucp::{Context, MemoryKind, StreamGroup};

const COUNT: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: it only tries to load the driver.
    if !unsafe { sys::is_culib_present() } {
        println!("skipped: there is no CUDA driver (libcuda.so.1)");
        return Ok(());
    }
    let Ok(gpu) = CudaContext::new(0).inspect_err(|cause| println!("skipped: no GPU: {cause:?}"))
    else {
        return Ok(());
    };
    let context = Context::new()?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let (to_bob, to_alice) = (alice.endpoint(bob.address())?, bob.endpoint(alice.address())?);

    let (hers, his) = (gpu.new_stream()?, gpu.new_stream()?);
    let numbers = Vec::from_iter(0..COUNT as u32);
    let (original, mut copy) = (hers.clone_htod(&numbers)?, his.alloc_zeros::<u32>(COUNT)?);

    // The copy to the GPU and the fill may still be running. Each transfer waits for its own.
    thread::scope(|scope| {
        let send = scope.spawn(|| to_bob.send(1, &original).wait());
        let receive = scope.spawn(|| bob.receive(1, &mut copy).wait().map(drop));
        [send, receive].into_iter().try_for_each(|it| it.join().expect("a thread panicked"))
    })?;
    assert!(his.clone_dtoh(&copy)? == numbers);
    let path = to_bob.path(4 * COUNT, MemoryKind::Cuda, MemoryKind::Cuda)?;
    println!("moved {COUNT} numbers between GPU buffers over {}", path.transport);

    // The host only queues: each copy back to it waits on its stream for the exchange.
    let (mut for_her, mut for_him) =
        (hers.alloc_zeros::<u32>(COUNT)?, his.alloc_zeros::<u32>(COUNT)?);
    let her_group =
        StreamGroup::new(&hers).send(&to_bob, 2, &original).receive(&to_bob, 2, &mut for_her);
    let his_group =
        StreamGroup::new(&his).send(&to_alice, 2, &copy).receive(&to_alice, 2, &mut for_him);
    let requests = [her_group.start()?, his_group.start()?];
    assert!(hers.clone_dtoh(&for_her)? == numbers && his.clone_dtoh(&for_him)? == numbers);
    for request in requests.into_iter().flatten() {
        request.wait()?;
    }
    println!("exchanged them in stream order");
    Ok(())
}
