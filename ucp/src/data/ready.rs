//! What comes before a buffer may be touched: finding its kind of memory, and waiting for the device's
//! work on it.

use std::sync::Arc;
use std::task::{Poll, Waker};

use ucs::{MemoryKind, Result, Span, error, other_gpus};
use uct::Device;

use super::staged::Stage;
use super::{Data, Extra};

/// What kind of memory a `span` that is not empty is. That of a GPU which UCR cannot use is an error.
#[inline]
pub fn kind_of(span: Span, device: Option<&Arc<dyn Device>>) -> Result<MemoryKind> {
    match device.map_or(Ok(MemoryKind::Host), |device| device.locate(span)) {
        unknown @ (Ok(MemoryKind::Host) | Err(_)) => other_gpus::check(span).and(unknown),
        known => known,
    }
}

impl Data {
    /// Takes hold of the memory's registration, or finds out its kind. A bad buffer shows when it is asked
    /// whether it is [ready](Data::ready).
    #[inline(always)]
    pub(crate) fn resolve(&mut self, device: Option<&Arc<dyn Device>>) {
        if let Some(extra) = &mut self.extra
            && extra.later_anchor.is_some()
        {
            extra.take_hold();
        } else if self.kind.is_none()
            && (device.is_some() || other_gpus::is_checked(self.len()))
            && let Err(error) = self.locate(device)
        {
            self.extra().fault.get_or_insert(error);
        }
    }

    fn locate(&mut self, device: Option<&Arc<dyn Device>>) -> Result<()> {
        match &self.extra {
            None if self.is_empty() => {}
            None => match kind_of(self.span, device)? {
                MemoryKind::Host => {}
                kind => self.add_extent(device, self.span, kind)?,
            },
            Some(extra) => {
                for extent in extra.shape.extents(self.span) {
                    self.add_extent(device, extent, kind_of(extent, device)?)?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn add_extent(
        &mut self,
        device: Option<&Arc<dyn Device>>,
        span: Span,
        kind: MemoryKind,
    ) -> Result<()> {
        if self.kind.replace(kind).is_some_and(|first| first != kind) {
            return Err(error!(InvalidInput, "one buffer mixes kinds of memory; send them apart"));
        }
        if let Some(device) = device.filter(|_| kind != MemoryKind::Host) {
            let extra = self.extra();
            // A gate orders the buffer by itself, and waiting for another stream could deadlock.
            match extra.gate {
                Some(_) => extra.retained.push(device.retain(span)?),
                None => extra.settling.extend(device.settle(span)?),
            }
            extra.stage.get_or_insert_with(|| Stage::new(device.clone()));
        }
        Ok(())
    }

    /// Whether the memory may be touched yet.
    #[inline]
    pub(crate) fn ready(&mut self) -> Poll<Result<()>> {
        self.extra.as_mut().map_or(Poll::Ready(Ok(())), |extra| extra.ready())
    }

    /// Asks for `waker` to be used when the wait is over. On `false` it must be polled.
    pub(crate) fn wake(&mut self, waker: &Waker) -> bool {
        let Some(extra) = &mut self.extra else { return false };
        match (extra.settling.last_mut(), &extra.gate) {
            (Some(settling), _) => settling.wake(waker),
            (None, Some(gate)) => gate.wake(waker),
            (None, None) => false,
        }
    }
}

impl Extra {
    fn take_hold(&mut self) {
        self.anchor = self.later_anchor.take().and_then(|anchor| anchor.upgrade());
        if self.anchor.is_none() {
            self.fault = Some(error!(InvalidInput, "the buffer's registration has ended"));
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
