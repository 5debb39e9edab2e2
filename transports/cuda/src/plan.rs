//! Choosing the context in which to make a copy, and what makes it.
//!
//! The driver's copy takes the lock of each context that owns one of its ends, so it waits while any of
//! them is [held](crate::held). A kernel's launch takes only its own context's.

use std::sync::Arc;

use ucs::{MemoryKind, Result, Span, error};
use uct::Piece;

use crate::apart::context_for;
use crate::context::Context;
use crate::kernel::Order;
use crate::pointer::{self, Allocator, Place};
use crate::queue::Lane;

/// What may make a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// A kernel or the driver, whichever is quicker.
    Either,
    /// A kernel, as the driver could be held up by another context.
    Kernel,
    /// The driver, as no kernel reaches both ends, or one would wait for a time slice.
    Driver,
    /// The [copy engines](crate::engines), for a copy within a GPU.
    Engines,
}

impl Way {
    /// For ends that the kernels of `context` reach. One may be `owned` by an application's context.
    pub fn within(context: &Context, owned: bool, on_one_gpu: bool) -> Self {
        match context.is_own {
            false => Self::Either,
            true if owned => Self::Kernel,
            true if on_one_gpu => Self::Engines,
            true => Self::Driver,
        }
    }

    pub fn suits_a_kernel(self) -> bool {
        matches!(self, Self::Either | Self::Kernel)
    }
}

/// One copy, of more than no bytes.
#[derive(Clone, Copy)]
pub struct Move {
    pub order: Order,
    pub way: Way,
}

pub enum Plan {
    Issue(Arc<Context>, Lane, Move),
    /// The host's end is not pinned, and this context has gates: it is [relayed](crate::relay).
    Relay(Arc<Context>, Lane),
    /// Neither a kernel nor the driver can be asked to reach both ends.
    ThroughHost,
}

/// Checks a piece, and says where and how to copy it.
pub fn plan(piece: &Piece) -> Result<Plan> {
    let (from, to) = (piece.from.address as u64, piece.to.address as u64);
    let order = Order { from, to, len: piece.from.len as u64 };
    let (place, host, lane) = match (End::of(piece.from)?, End::of(piece.to)?) {
        (End::Device(from), End::Device(to)) => return between_devices(&from, &to, order),
        (host, End::Device(to)) => (to, host, Lane::Upload),
        (End::Device(from), host) => (from, host, Lane::Download),
        _ => return Err(error!(InvalidInput, "neither {from:#x} nor {to:#x} is GPU memory")),
    };
    let context = context_for(&place)?;
    let way = match host {
        End::Pageable if context.has_gated() => return Ok(Plan::Relay(context, lane)),
        End::Pinned if context.counters.has_one_address() => {
            Way::within(&context, place.is_owned(), false)
        }
        _ => Way::Driver,
    };
    Ok(Plan::Issue(context, lane, Move { order, way }))
}

fn between_devices(from: &Place, to: &Place, order: Order) -> Result<Plan> {
    let issue = |context, way| Ok(Plan::Issue(context, Lane::Device, Move { order, way }));
    let context = context_for(to)?;
    if context.is_home_of(from) || (context.is_own && from.ordinal == context.ordinal) {
        let way = Way::within(&context, from.is_owned() || to.is_owned(), true);
        return issue(context, way);
    }
    let is_gated_source = |other: &Arc<Context>| other.has_gated() && other.is_home_of(from);
    let source = Context::all().into_iter().find(is_gated_source);
    let (context, far, start) = match source.filter(|_| !context.has_gated()) {
        Some(source) => (source, to, order.to),
        None => (context, from, order.from),
    };
    context.approach(far)?;
    // The driver finds its own way to another GPU's memory only if a context owns that.
    let is_reached = || context.reaches(far, start + order.len);
    match context.has_gated() {
        false if far.is_owned() || is_reached()? => issue(context, Way::Driver),
        true if is_reached()? => issue(context, Way::Kernel),
        _ => Ok(Plan::ThroughHost),
    }
}

/// One end of a piece.
enum End {
    Device(Place),
    Pinned,
    Pageable,
}

impl End {
    fn of(span: Span) -> Result<Self> {
        match Place::of(span) {
            Ok(place) if place.allocator == Allocator::Pinned => Ok(Self::Pinned),
            Ok(place) => Ok(Self::Device(place)),
            // The driver would take freed GPU memory for the host's, and fault on it.
            Err(_) if pointer::locate(span) == Ok(MemoryKind::Host) => Ok(Self::Pageable),
            Err(error) => Err(error),
        }
    }
}
