//! A call that has GPU memory, and which of three ways it takes.
//!
//! - Gather, scatter and all-to-all are only messages, which take any memory.
//! - If all ranks are on one host and can map each other's buffers, [kernels](super::mapped) do all
//!   the work.
//! - Otherwise the data is [staged](super::staging), and the other ranks see a rank with host
//!   memory.

use std::sync::Arc;
use std::task::Poll;

use ucs::{MemoryKind, Result, Span, other_gpus};
use uct::{Device, Pending};

use super::executor::{Halt, View};
use super::mapped::Mapped;
use super::staging::{Staging, poll_all};
use crate::collective::algorithm::Topology;
use crate::collective::call::Call;
use crate::collective::shape::Window;
use crate::collective::shared::{Board, Obstacle};

/// How a call was carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    /// All of this rank's memory was the host's.
    OnHost,
    /// Kernels worked on the ranks' own buffers.
    ByKernel,
    /// GPU buffers were sent as they are.
    ByMessage,
    /// GPU buffers were copied through the host.
    Staged,
}

enum Way {
    /// The application's last copies into the buffers may not have ended.
    Settling(Vec<Box<dyn Pending>>),
    Messages,
    Mapped(Box<Mapped>),
    Staged(Staging),
}

pub struct OnGpu {
    device: Arc<dyn Device>,
    /// For the input and the output.
    on_device: [bool; 2],
    way: Way,
}

impl OnGpu {
    /// `None` if all of the call's memory is the host's.
    #[inline(never)]
    pub fn find(device: Option<&Arc<dyn Device>>, call: &Call) -> Result<Option<Box<Self>>> {
        let spans = [call.input.sample(), call.output.sample()];
        spans.into_iter().filter(|it| it.len > 0).try_for_each(other_gpus::check)?;
        let Some(device) = device else { return Ok(None) };
        let is_on_device = |span: Span| {
            Ok::<_, ucs::Error>(span.len > 0 && device.locate(span)? != MemoryKind::Host)
        };
        let on_device = [is_on_device(spans[0])?, is_on_device(spans[1])?];
        if on_device == [false; 2] {
            return Ok(None);
        }
        let settling = spans.into_iter().zip(on_device).filter(|it| it.1);
        let way = match call.kind.has_windows() {
            true => Way::Settling(
                settling.filter_map(|it| device.settle(it.0).transpose()).collect::<Result<_>>()?,
            ),
            false => Way::Messages,
        };
        Ok(Some(Box::new(Self { device: device.clone(), on_device, way })))
    }

    /// Does what comes before a window's schedule. Returns whether the whole call has been done
    /// without one.
    ///
    /// # Safety
    /// The call's memory stays valid until it has [finished](OnGpu::finish).
    #[inline(never)]
    pub unsafe fn prepare(
        &mut self,
        call: &Call,
        window: Window,
        topology: &Topology,
        board: &mut Board,
        linger: &mut impl FnMut() -> bool,
    ) -> Result<bool, Halt> {
        loop {
            // SAFETY: passed on to the caller.
            match unsafe { self.try_to_prepare(call, window, topology, board) } {
                Err(Halt::Busy | Halt::Board(Obstacle::Behind(_))) if linger() => {}
                result => return result,
            }
        }
    }

    unsafe fn try_to_prepare(
        &mut self,
        call: &Call,
        window: Window,
        topology: &Topology,
        board: &mut Board,
    ) -> Result<bool, Halt> {
        let staged =
            || Staging::new(self.device.clone(), call, self.on_device, window.len).map(Way::Staged);
        loop {
            self.way = match &mut self.way {
                Way::Settling(work) => {
                    Halt::unless_ready(poll_all(work))?;
                    let is_one_host = board.size() == topology.peers().len();
                    match is_one_host
                        .then(|| Mapped::new(call, self.on_device, board.size()))
                        .flatten()
                    {
                        Some(mapped) => Way::Mapped(mapped.into()),
                        None => {
                            (board.size() > 0).then(|| board.enter());
                            staged()?
                        }
                    }
                }
                Way::Messages => return Ok(false),
                // SAFETY: passed on to the caller.
                Way::Mapped(mapped) => match unsafe { mapped.advance(call, &*self.device, board) }?
                {
                    true => return Ok(true),
                    false => staged()?,
                },
                Way::Staged(staging) => {
                    // SAFETY: as above.
                    return Halt::unless_ready(unsafe { staging.prepare(call, window) })
                        .map(|()| false);
                }
            };
        }
    }

    /// The host memory that stands for the input and the output, unless the schedule takes them as
    /// they are.
    pub fn views<'a>(&'a self, call: &'a Call, window: Window) -> Option<[View<'a>; 2]> {
        match &self.way {
            Way::Staged(staging) => Some(staging.views(call, window)),
            _ => None,
        }
    }

    /// Does what follows a window's schedule.
    ///
    /// # Safety
    /// As for [`OnGpu::prepare`].
    pub unsafe fn deliver(&mut self, call: &Call, window: Window) -> Result<()> {
        match &mut self.way {
            // SAFETY: passed on to the caller.
            Way::Staged(staging) => unsafe { staging.deliver(call, window) },
            _ => Ok(()),
        }
    }

    /// Gives the call up, and says whether no GPU touches its memory any more.
    pub fn abandon(&mut self, board: &Board) -> Poll<()> {
        loop {
            match (self.finish(), &mut self.way) {
                (Err(Halt::Failed(_)), _) => {}
                (Err(_), _) => return Poll::Pending,
                (Ok(_), Way::Mapped(mapped)) => return mapped.withdraw(board),
                (Ok(_), _) => return Poll::Ready(()),
            }
        }
    }

    /// Waits for the work that this rank has given the GPU. After a failure there may be more.
    pub fn finish(&mut self) -> Result<Means, Halt> {
        let (polled, means) = match &mut self.way {
            Way::Settling(work) => (poll_all(work), Means::Staged),
            Way::Messages => return Ok(Means::ByMessage),
            Way::Mapped(mapped) => (mapped.drain(), Means::ByKernel),
            Way::Staged(staging) => (staging.drain(), Means::Staged),
        };
        Halt::unless_ready(polled).map(|()| means)
    }
}
