//! A call that has GPU memory, and which of three ways it takes.
//!
//! - Gather, scatter and all-to-all are only messages, which take any memory.
//! - If all ranks are on one host and can map each other's buffers, [kernels](super::mapped) do all
//!   the work.
//! - Otherwise the data is [staged](super::staging), and the other ranks see a rank with host
//!   memory. In a reduction between hosts, kernels first make [each host's sum](super::host_sum).

use std::sync::Arc;
use std::task::Poll;

use ucs::{MemoryKind, Result, Span, other_gpus};
use uct::{Device, Pending};

use super::executor::{Halt, View, WaitPolicy};
use super::host_sum::HostSum;
use super::mapped::Mapped;
use super::plans::Plans;
use super::staging::{Staging, poll_all};
use crate::collective::call::Call;
use crate::collective::shape::Window;
use crate::collective::shared::{Board, Obstacle};

/// How a call was carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataPath {
    /// All of this rank's memory was the host's.
    OnHost,
    /// Kernels worked on the ranks' own buffers.
    ByKernel,
    /// GPU buffers were sent as they are.
    ByMessage,
    /// GPU buffers were copied through the host.
    Staged,
    /// Kernels made this host's sum, which then was.
    SummedAndStaged,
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
    /// It is there while the kernels make it, and afterwards if they have.
    sum: Option<HostSum>,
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
        Ok(Some(Box::new(Self { device: device.clone(), on_device, way, sum: None })))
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
        plans: &mut Plans,
        board: &mut Board,
        policy: &mut impl WaitPolicy,
    ) -> Result<bool, Halt> {
        loop {
            // SAFETY: passed on to the caller.
            match unsafe { self.try_to_prepare(call, window, plans, board) } {
                Err(Halt::Busy | Halt::Board(Obstacle::Behind(_))) if policy.again(false) => {}
                result => return result,
            }
        }
    }

    unsafe fn try_to_prepare(
        &mut self,
        call: &Call,
        window: Window,
        plans: &mut Plans,
        board: &mut Board,
    ) -> Result<bool, Halt> {
        let staged = |rest: &Call, on_device| {
            Staging::new(self.device.clone(), rest, on_device, [call.longest(), window.len])
                .map(Way::Staged)
        };
        loop {
            self.way = match &mut self.way {
                Way::Settling(work) => {
                    Halt::unless_ready(poll_all(work))?;
                    let (topology, size) = (plans.topology(), board.size());
                    let mapped = if size == topology.peers().len() {
                        Mapped::new(call, self.on_device, size)
                    } else {
                        self.sum = (size > 0)
                            .then(|| HostSum::new(call, self.on_device, topology))
                            .flatten();
                        self.sum.as_ref().and_then(|it| Mapped::new(&it.local, [true; 2], size))
                    };
                    match mapped {
                        Some(mapped) => Way::Mapped(mapped.into()),
                        None => {
                            (size > 0).then(|| board.enter());
                            self.sum = None;
                            staged(call, self.on_device)?
                        }
                    }
                }
                Way::Messages => return Ok(false),
                Way::Mapped(mapped) => {
                    let work = self.sum.as_ref().map_or(call, |it| &it.local);
                    // SAFETY: passed on to the caller.
                    match (unsafe { mapped.advance(work, &*self.device, board) }?, &self.sum) {
                        (true, None) => return Ok(true),
                        (true, Some(HostSum { rest, .. })) => {
                            plans.set_summed(true);
                            plans.select(call)?;
                            staged(rest, [rest.input.count() > 0, self.on_device[1]])?
                        }
                        (false, _) => {
                            self.sum = None;
                            staged(call, self.on_device)?
                        }
                    }
                }
                Way::Staged(staging) => {
                    let rest = self.sum.as_ref().map_or(call, |it| &it.rest);
                    // SAFETY: as above.
                    return Halt::unless_ready(unsafe { staging.prepare(rest, window) })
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
    pub fn abandon(&mut self, board: &Board, is_lost: impl Fn(usize) -> bool) -> Poll<()> {
        loop {
            match (self.finish(), &mut self.way) {
                (Err(Halt::Failed(_)), _) => {}
                (Err(_), _) => return Poll::Pending,
                (Ok(_), Way::Mapped(mapped)) => return mapped.withdraw(board, is_lost),
                (Ok(_), _) => return Poll::Ready(()),
            }
        }
    }

    /// Waits for the work that this rank has given the GPU. After a failure there may be more.
    pub fn finish(&mut self) -> Result<DataPath, Halt> {
        let (polled, path) = match &mut self.way {
            Way::Settling(work) => (poll_all(work), DataPath::Staged),
            Way::Messages => return Ok(DataPath::ByMessage),
            Way::Mapped(mapped) => (mapped.drain(), DataPath::ByKernel),
            Way::Staged(staging) if self.sum.is_some() => {
                (staging.drain(), DataPath::SummedAndStaged)
            }
            Way::Staged(staging) => (staging.drain(), DataPath::Staged),
        };
        Halt::unless_ready(polled).map(|()| path)
    }
}
