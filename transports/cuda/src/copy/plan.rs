//! Choosing the context in which to make a copy, and what makes it.
//!
//! The driver's copy takes the lock of each context that owns one of its ends, so a
//! [blocking call](crate::deferred) in any of them holds it up. A kernel's launch takes only its own context's.

use std::sync::Arc;

use ucs::{MemoryKind, Result, Span, error};
use uct::Piece;

use super::copier::Copier;
use super::private_context::copier_for;
use super::streams::{Lane, Move, Way};
use crate::copy_kernel::Order;
use crate::driver::pointer::{Allocator, Place};
use crate::memory::locate::locate;
use crate::stream_order::retained::place_of;

#[derive(Clone)]
pub enum Plan {
    Issue(Arc<Copier>, Lane, Move),
    /// The host's end is not pinned, or no one context can be asked to reach both ends.
    Relay(Arc<Copier>),
}

/// Plans the pieces of one list. Those in the same two allocations as the one before need no question of the driver.
#[derive(Default)]
pub struct Planner(Option<([End; 2], Plan)>);

impl Planner {
    /// Checks a piece, and says where and how to copy it.
    pub fn plan(&mut self, piece: &Piece) -> Result<Plan> {
        let (from, to) = (piece.from.address as u64, piece.to.address as u64);
        let order = Order { from, to, len: piece.from.len as u64 };
        if let Some(([from, to], Plan::Issue(copier, lane, last))) = &self.0
            && from.holds(piece.from)
            && to.holds(piece.to)
        {
            return Ok(Plan::Issue(copier.clone(), *lane, Move { order, ..*last }));
        }
        let ends = [End::of(piece.from)?, End::of(piece.to)?];
        Ok(self.0.insert((ends, plan(ends, order)?)).1.clone())
    }
}

fn plan(ends: [End; 2], order @ Order { from, to, .. }: Order) -> Result<Plan> {
    let (place, host, lane) = match ends {
        [End::Device(from), End::Device(to)] => return between_devices(&from, &to, order),
        [host, End::Device(to)] => (to, host, Lane::Upload),
        [End::Device(from), host] => (from, host, Lane::Download),
        _ => return Err(error!(InvalidInput, "neither {from:#x} nor {to:#x} is GPU memory")),
    };
    let copier = copier_for(&place)?;
    let way = match (host, copier.context.is_private) {
        (End::Pageable, _) => return Ok(Plan::Relay(copier)),
        _ if !copier.context.has_host_addresses() => Way::Driver,
        (_, false) => Way::Either,
        (_, true) if place.is_owned() => Way::Kernel,
        (_, true) => Way::Driver,
    };
    Ok(Plan::Issue(copier, lane, Move { order, way }))
}

/// For GPU memory that the kernels of `copier` reach. One end may be `owned` by an application's context.
pub fn way_within(copier: &Copier, owned: bool, on_one_gpu: bool) -> Way {
    match (copier.context.is_private, on_one_gpu) {
        (true, _) if owned => Way::Kernel,
        (true, true) => Way::Engines,
        (false, true) => Way::Either,
        (_, false) => Way::BetweenGpus,
    }
}

fn between_devices(from: &Place, to: &Place, order: Order) -> Result<Plan> {
    let issue = |copier, way| Ok(Plan::Issue(copier, Lane::Device(0), Move { order, way }));
    let copier = copier_for(to)?;
    let context = &copier.context;
    if context.is_home_of(from) || (context.is_private && from.ordinal == context.ordinal) {
        let way = way_within(&copier, from.is_owned() || to.is_owned(), true);
        return issue(copier, way);
    }
    let is_gated_source = |it: &Arc<Copier>| it.gates.are_used() && it.context.is_home_of(from);
    let source = Copier::all().into_iter().find(is_gated_source);
    let (copier, far, start) = match source.filter(|_| !copier.gates.are_used()) {
        Some(source) => (source, to, order.to),
        None => (copier, from, order.from),
    };
    copier.enable_peer_access(far)?;
    // The driver finds its own way to another GPU's memory only if a context owns that.
    let is_reached = || copier.context.reaches(far, start + order.len);
    match copier.gates.are_used() {
        false if far.is_owned() || is_reached()? => issue(copier, Way::Driver),
        true if is_reached()? => issue(copier, Way::Kernel),
        // Its buffer must not belong to a context that a gate may hold up.
        _ => Ok(Plan::Relay(copier_for(far)?)),
    }
}

/// One end of a piece.
#[derive(Clone, Copy)]
pub enum End {
    Device(Place),
    Pinned(Place),
    Pageable,
}

impl End {
    fn holds(&self, span: Span) -> bool {
        matches!(self, Self::Device(place) | Self::Pinned(place) if place.holds(span))
    }

    pub fn of(span: Span) -> Result<Self> {
        match place_of(span) {
            Ok(place) if place.allocator == Allocator::Pinned => Ok(Self::Pinned(place)),
            Ok(place) => Ok(Self::Device(place)),
            // The driver would take freed GPU memory for the host's, and fault on it.
            Err(_) if locate(span) == Ok(MemoryKind::Host) => Ok(Self::Pageable),
            Err(error) => Err(error),
        }
    }
}
