//! What comes before a buffer may be touched: finding its kind of memory, and waiting for the device's
//! work on it.

use std::task::{Poll, Waker};

use ucs::{Result, Span, error};

use super::staged::Staging;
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
                let add = if extents.len() > 1 { Self::add_listed } else { Self::add_extent };
                extents.try_for_each(|extent| add(&mut self, devices, extent))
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
        if *self.kind.get_or_insert(kind) != kind {
            return Err(mixed());
        }
        let Some(device) = device else { return Ok(()) };
        let extra = self.extra();
        // A gate orders the buffer by itself, and waiting for another stream could deadlock.
        match extra.gate {
            Some(_) => extra.retained.push(device.retain(span)?),
            None => extra.settling.extend(device.settle(span)?),
        }
        let stage = extra.stage.get_or_insert_with(|| Staging::new(device.clone()));
        if stage.is_on(&device) { Ok(()) } else { Err(mixed()) }
    }

    /// The same for one span of many, most of which share an allocation.
    fn add_listed(&mut self, devices: &Devices, span: Span) -> Result<()> {
        if !self.is_settled(span) {
            self.add_extent(devices, span)?;
            if let Some(extra) = self.extra.as_mut().filter(|extra| extra.gate.is_none()) {
                extra.settled =
                    extra.stage.as_ref().and_then(|it| it.device().settled_around(span));
            }
        }
        Ok(())
    }

    fn is_settled(&self, span: Span) -> bool {
        self.extra.as_ref().and_then(|extra| extra.settled).is_some_and(|it| it.contains(span))
    }

    /// Adds the [bare](Data::bare) data `more` at the end, if it is good memory of the same kind.
    pub(super) fn append(&mut self, more: &Data, devices: &Devices) -> bool {
        let is_host = self.kind.unwrap_or_default() == ucs::MemoryKind::Host;
        let is_alike = match more.is_plain(devices) {
            true => is_host,
            false => self.add_listed(devices, more.span).is_ok(),
        };
        // Neighbours on a device may be two allocations.
        let bound = self.extra.as_ref().and_then(|extra| extra.settled);
        let may_merge = |both| is_host || bound.is_some_and(|it| it.contains(both));
        let shape = &mut self.extra.get_or_insert_default().shape;
        is_alike && shape.append(&mut self.span, more.span, may_merge)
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
