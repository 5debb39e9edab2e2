//! Allocations that stream-ordered transfers still use.
//!
//! The driver forgets an address as soon as `cudaFreeAsync` is called, and may hand it out again,
//! although the memory stays mapped until the stream gets there. So the allocation of a transfer behind
//! a gate is remembered. Only UCR's kernels can then copy it: the driver refuses to.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ucs::{Result, Span, lock};

use crate::pointer::Place;

/// Each allocation by its id, with the number of its users.
static RETAINED: Mutex<BTreeMap<u64, (Place, usize)>> = Mutex::new(BTreeMap::new());

/// While this lives, [`Place::of`] knows an allocation.
pub struct Retained(u64);

impl Retained {
    pub fn new(span: Span) -> Result<Self> {
        let place = Place::of(span)?;
        lock(&RETAINED).entry(place.id).or_insert((place, 0)).1 += 1;
        Ok(Self(place.id))
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        let mut retained = lock(&RETAINED);
        let unused = retained.get_mut(&self.0).is_some_and(|(_, users)| {
            *users -= 1;
            *users == 0
        });
        if unused {
            retained.remove(&self.0);
        }
    }
}

/// The oldest retained allocation that holds all of `span`.
#[cold]
pub fn find(span: Span) -> Option<Place> {
    lock(&RETAINED).values().map(|(place, _)| *place).find(|place| place.holds(span))
}
