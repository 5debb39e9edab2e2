//! A context with several devices. Each keeps its bytes scrambled in a way of its own, so a copy by the
//! processor or by the wrong device gives wrong data.

use std::sync::Arc;
use std::task::Poll;

use ucp::raw::{Data, Match, Started};
use ucp::{Context, MemoryKind, Result, Span};
use ucs::os::Mapping;
use uct::{Allocation, Attributes, Capabilities, Device, Pending, Piece, Stream, Transport};

use crate::{LONG, pattern, until};

struct Scrambler {
    memory: Mapping,
    key: u8,
}

struct Done;

impl Pending for Done {
    fn poll(&mut self) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }
}

struct Staging(Mapping);

impl Allocation for Staging {
    fn span(&self) -> Span {
        self.0.span()
    }
}

impl Scrambler {
    fn key_of(&self, span: Span) -> u8 {
        let offset = span.address.addr().wrapping_sub(self.memory.span().address.addr());
        if offset < self.memory.span().len { self.key } else { 0 }
    }

    fn copy_now(&self, Piece { from, to }: Piece) {
        let key = self.key_of(from) ^ self.key_of(to);
        for index in 0..from.len {
            // SAFETY: both spans are mapped.
            unsafe { *to.address.add(index) = *from.address.add(index) ^ key };
        }
    }
}

impl Device for Scrambler {
    fn locate(&self, span: Span) -> Result<MemoryKind> {
        Ok(if self.key_of(span) == 0 { MemoryKind::Host } else { MemoryKind::Cuda })
    }

    fn settle(&self, _: Span) -> Result<Option<Box<dyn Pending>>> {
        Ok(None)
    }

    unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>> {
        pieces.iter().for_each(|&piece| self.copy_now(piece));
        Ok(Box::new(Done))
    }

    fn staging(&self, _: Span) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Staging(Mapping::private(1 << 18)?)))
    }

    unsafe fn gate(&self, _: Stream) -> Result<Box<dyn Pending>> {
        unreachable!("it has no streams")
    }

    fn retain(&self, _: Span) -> Result<Box<dyn Send>> {
        unreachable!("only a buffer behind a gate is retained")
    }

    fn allocate(&self, _: MemoryKind, _: usize) -> Result<Box<dyn Allocation>> {
        unreachable!("its memory is there from the start")
    }

    fn serve_kernels(&self, _: Span) -> Result<Box<dyn Send + Sync>> {
        unreachable!("it has no kernels")
    }
}

struct Driver(Attributes, Arc<Scrambler>);

impl Transport for Driver {
    fn attributes(&self) -> &Attributes {
        &self.0
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(self.1.clone())
    }
}

#[test]
fn each_buffer_is_copied_by_the_device_that_has_it() -> Result<()> {
    let mut settings = crate::context("shm").settings().clone();
    settings.set("UCX_TLS", "shm,first,second")?;
    let like = *ucr_tcp::Tcp::new(&settings).attributes();
    let devices = [0x55, 0xaa]
        .map(|key| Arc::new(Scrambler { memory: Mapping::private(LONG).unwrap(), key }));
    let drivers = ["first", "second"].into_iter().zip(&devices).map(|(name, device)| {
        let (capabilities, memory) = (Capabilities::DEVICE, &[MemoryKind::Cuda]);
        Arc::new(Driver(
            Attributes { name, aliases: &[], capabilities, memory, ..like },
            device.clone(),
        )) as _
    });
    // SAFETY: the devices keep the contract.
    let context = unsafe { Context::with_transports(settings, drivers.collect()) }?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let peer = alice.enter().endpoint(bob.address())?;
    for (from, to, len) in [(0, 1, 8), (1, 0, 5000), (0, 1, LONG), (1, 0, LONG - 1)] {
        let (from, to, wanted, mut got) =
            (&devices[from], &devices[to], pattern(len), vec![0; len]);
        let [source, sink] = [from, to].map(|device| device.memory.span().take(len));
        from.copy_now(Piece { from: wanted[..].into(), to: source });
        to.copy_now(Piece { from: got[..].into(), to: sink });
        // SAFETY: the devices outlive the workers.
        let started = unsafe {
            let any = Match { tag: 0, mask: 0, peer: None };
            _ = alice.enter().send(peer, 0, Data::contiguous(source), false, || None);
            bob.enter().receive(any, Data::contiguous(sink), || None)
        };
        assert!(!matches!(started, Started::Done(outcome) if outcome.result.is_err()));
        until([&alice, &bob], || {
            to.copy_now(Piece { from: sink, to: got.as_mut_slice().into() });
            got == wanted
        });
    }
    Ok(())
}
