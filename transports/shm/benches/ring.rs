//! What a frame costs the processor, with both ends in one thread so that no cache line moves.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use socket2::{Domain, SockAddr};
use ucr_shm::SharedMemory;
use ucs::os::Socket;
use uct::{Control, Header, Sent, Transport};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Socket::new(Domain::UNIX)?;
    listener.bind(&SockAddr::unix("")?)?;
    listener.listen(1)?;
    let open = |socket| SharedMemory::default().interface()?.channel(Control::Socket(socket), 0);
    let mut sender = open(Socket::dial(&listener.local_addr()?)?)?;
    let mut receiver = open(listener.accept()?.0)?;

    let mut criterion = Criterion::default().configure_from_args();
    criterion.bench_function("idle poll", |bencher| bencher.iter(|| receiver.receive()));
    let mut group = criterion.benchmark_group("send and receive");
    for len in [8, 112, 3000, 32 * 1024] {
        let (from, mut to) = (vec![1u8; len], vec![0u8; len]);
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::from_parameter(len), |bencher| {
            // SAFETY: both buffers are vectors, and the frame is read before the next call.
            bencher.iter(|| unsafe {
                assert_eq!(sender.send(Header::default(), &[], from[..].into()), Sent::Left);
                let frame = receiver.receive().ok().flatten().expect("a frame was just sent");
                frame.payload.copy_to(black_box(&mut to[..]).into())
            });
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
