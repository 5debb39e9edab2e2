//! What comes before a buffer may be touched: finding its kind of memory, and waiting for the device's
//! work on it.

use std::task::{Poll, Waker};

use ucs::{Result, Span, error};

use super::staged::Stage;
use super::{Data, Devices, Extra, Residence};

impl Data {
    /// Takes hold of the memory's registration, or finds out its kind. A bad buffer shows when it is asked
    /// whether it is [ready](Data::ready).
    #[inline(always)]
    pub(super) fn resolve(&mut self, devices: &Devices) {
        if !self.is_plain(devices) {
            // By value, so that plain data can stay in registers.
            *self = std::mem::replace(self, Self::empty()).resolved(devices);
        }
    }

    /// Whether it is sure to be contiguous host memory, with nothing to wait for or to keep.
    #[inline(always)]
    pub(crate) fn is_plain(&self, devices: &Devices) -> bool {
        self.extra.is_none() && (self.kind.is_some() || !devices.may_hold(self.len()))
    }

    #[inline(never)]
    fn resolved(mut self, devices: &Devices) -> Self {
        let located = match &mut self.extra {
            Some(extra) if extra.later_anchor.is_some() => extra.take_hold(),
            _ if self.kind.is_some() || !devices.may_hold(self.span.len) => Ok(()),
            None => self.add_extent(devices, self.span),
            Some(extra) => {
                let mut extents = extra.shape.extents(self.span).into_iter();
                extents.try_for_each(|extent| self.add_extent(devices, extent))
            }
        };
        if let Err(error) = located {
            self.extra().fault.get_or_insert(error);
        }
        self
    }

    #[inline(always)]
    fn add_extent(&mut self, devices: &Devices, span: Span) -> Result<()> {
        let Residence { kind, device } = devices.locate(span)?;
        let mixed = || error!(InvalidInput, "one buffer mixes kinds of memory; send them apart");
        if self.kind.replace(kind).is_some_and(|first| first != kind) {
            return Err(mixed());
        }
        let Some(device) = device else { return Ok(()) };
        let extra = self.extra();
        // A gate orders the buffer by itself, and waiting for another stream could deadlock.
        match extra.gate {
            Some(_) => extra.retained.push(device.retain(span)?),
            None => extra.settling.extend(device.settle(span)?),
        }
        let stage = extra.stage.get_or_insert_with(|| Stage::new(device.clone()));
        if stage.is_on(&device) { Ok(()) } else { Err(mixed()) }
    }

    /// Whether the memory may be touched yet.
    #[inline(always)]
    pub(super) fn ready(&mut self) -> Poll<Result<()>> {
        self.extra.as_mut().map_or(Poll::Ready(Ok(())), |extra| extra.ready())
    }

    /// Whether it is host memory that may be touched now.
    pub(crate) fn is_at_hand(&mut self, devices: &Devices) -> Result<bool> {
        self.resolve(devices);
        Ok(self.ready()?.is_ready() && self.kind.unwrap_or_default() == ucs::MemoryKind::Host)
    }

    #[inline(always)]
    pub(crate) fn is_packed(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| matches!(extra.shape, super::Shape::Packed(_)))
    }
}

impl Extra {
    fn take_hold(&mut self) -> Result<()> {
        self.anchor = self.later_anchor.take().and_then(|anchor| anchor.upgrade());
        let ended = || error!(InvalidInput, "the buffer's registration has ended");
        self.anchor.as_ref().map(drop).ok_or_else(ended)
    }

    pub(super) fn wake(&mut self, waker: &Waker) -> bool {
        match (self.settling.last_mut(), &self.gate) {
            (Some(settling), _) => settling.wake(waker),
            (None, Some(gate)) => gate.wake(waker),
            (None, None) => false,
        }
    }

    pub(super) fn ready(&mut self) -> Poll<Result<()>> {
        while self.fault.is_none() {
            let waited = match (self.settling.last_mut(), &self.gate) {
                (Some(settling), _) => std::task::ready!(settling.poll()),
                (None, Some(gate)) => std::task::ready!(gate.poll()),
                (None, None) => Ok(()),
            };
            self.fault = waited.err();
            if self.settling.pop().is_none() {
                break;
            }
        }
        Poll::Ready(self.fault.clone().map_or(Ok(()), Err))
    }
}
