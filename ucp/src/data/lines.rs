//! A copy to a device's memory that a kernel reads [line by line](ucs::lines) meanwhile.
//!
//! A device copies in no order. So it copies twice: first with zero for each line's last word, and then whole.

use std::sync::Arc;
use std::task::{Poll, ready};

use ucs::Result;
use ucs::lines::last_words;
use uct::{Device, Pending, Piece};

pub struct CopyInLines {
    device: Arc<dyn Device>,
    piece: Piece,
    /// The last words, during the first copy.
    kept: Option<Vec<u8>>,
    copy: Box<dyn Pending>,
}

impl CopyInLines {
    /// # Safety
    /// As for [`Device::copy`]. The piece is read from host memory that nothing else touches meanwhile.
    pub unsafe fn start(device: &Arc<dyn Device>, piece: Piece) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            let take = |offset| piece.from.address.add(offset).replace(0);
            let kept = Some(last_words(piece.to).flatten().map(take).collect());
            Ok(Self { copy: device.copy(&[piece])?, device: device.clone(), piece, kept })
        }
    }
}

impl Pending for CopyInLines {
    fn poll(&mut self) -> Poll<Result<()>> {
        ready!(self.copy.poll())?;
        let Some(kept) = self.kept.take() else { return Poll::Ready(Ok(())) };
        // SAFETY: the piece stays valid until this is ready, and no copy of it is running.
        unsafe {
            for (offset, byte) in last_words(self.piece.to).flatten().zip(kept) {
                self.piece.from.address.add(offset).write(byte);
            }
            self.copy = self.device.copy(&[self.piece])?;
        }
        self.copy.poll()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use ucs::lines::LINE;
    use ucs::os::Mapping;
    use ucs::{MemoryKind, Span};
    use uct::{Allocation, Stream};

    use super::*;
    use crate::data::{Buffer, Data, Residence};

    /// Copies from the last byte to the first, and notes each line that shows its last byte before its first.
    #[derive(Default)]
    struct Backwards(Mutex<usize>);
    struct Done;
    struct Pages(Mapping);

    impl Pending for Done {
        fn poll(&mut self) -> Poll<Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    impl Allocation for Pages {
        fn span(&self) -> Span {
            self.0.span()
        }
    }

    impl Device for Backwards {
        unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>> {
            for &Piece { from, to } in pieces {
                for offset in (0..to.len).rev() {
                    // SAFETY: both are host memory, in whole lines.
                    unsafe {
                        let (byte, at) = (*from.address.add(offset), to.address.add(offset));
                        let is_early =
                            offset % LINE == LINE - 1 && byte != 0 && *at.sub(LINE - 1) == 0;
                        *ucs::lock(&self.0) += usize::from(is_early);
                        at.write(byte);
                    }
                }
            }
            Ok(Box::new(Done))
        }

        fn staging(&self, _: Span) -> Result<Box<dyn Allocation>> {
            Ok(Box::new(Pages(Mapping::private(64 << 10)?)))
        }

        fn settle(&self, _: Span) -> Result<Option<Box<dyn Pending>>> {
            Ok(None)
        }

        fn locate(&self, _: Span) -> Result<MemoryKind> {
            Ok(MemoryKind::Cuda)
        }

        unsafe fn gate(&self, _: Stream) -> Result<Box<dyn Pending>> {
            unreachable!("it has no streams")
        }

        fn retain(&self, _: Span) -> Result<Box<dyn Send>> {
            unreachable!("it has no streams")
        }

        fn allocate(&self, _: MemoryKind, _: usize) -> Result<Box<dyn Allocation>> {
            unreachable!("it is given its memory")
        }

        fn serve_kernels(&self, _: Span) -> Result<Box<dyn Send + Sync>> {
            unreachable!("it has no kernels")
        }
    }

    #[test]
    fn a_staged_line_shows_its_last_word_only_when_it_is_whole() {
        const LINES: usize = 1500;
        let bytes = Vec::from_iter((0..LINES * LINE).map(|index| index as u8 | 1));
        for (describe, early) in [(Data::in_lines as fn(_) -> _, 0), (|data| data, LINES)] {
            let (device, pages) =
                (Arc::<Backwards>::default(), Mapping::private(bytes.len()).unwrap());
            let residence = Residence { kind: MemoryKind::Cuda, device: Some(device.clone()) };
            let data = describe(Data::contiguous(pages.span().take(bytes.len())));
            // SAFETY: the pages outlive the buffer.
            let mut buffer = unsafe { Buffer::anchored(data, &residence, Arc::new(())) };
            for (index, piece) in bytes.chunks(1000).enumerate() {
                buffer.write(index * 1000, piece.into(), true);
            }
            assert_eq!(buffer.drain(false, true), Poll::Ready(Ok(())));
            // SAFETY: the pages are ours again.
            assert_eq!(unsafe { pages.span().take(bytes.len()).to_vec() }, bytes);
            assert_eq!(*ucs::lock(&device.0), early);
        }
    }
}
