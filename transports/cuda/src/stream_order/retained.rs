//! Allocations that stream-ordered transfers still use.
//!
//! The driver forgets an address as soon as `cudaFreeAsync` is called, and may hand it out again,
//! although the memory stays mapped until the stream gets there. So the allocation of a transfer behind
//! a gate is remembered. Only UCR's kernels can then copy it: the driver refuses to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use ucs::{Result, Span, lock};

use crate::driver::pointer::Place;

/// Each allocation by its id.
static RETAINED: Mutex<BTreeMap<u64, Weak<Place>>> = Mutex::new(BTreeMap::new());

/// While the result lives, [`place_of`] knows the allocation of `span`.
pub fn retain(span: Span) -> Result<Arc<Place>> {
    let (place, mut retained) = (place_of(span)?, lock(&RETAINED));
    Ok(retained.get(&place.id).and_then(Weak::upgrade).unwrap_or_else(|| {
        let place = Arc::new(place);
        retained.retain(|_, other| other.strong_count() > 0);
        retained.insert(place.id, Arc::downgrade(&place));
        place
    }))
}

/// As [`Place::of`], or else the oldest retained allocation that holds all of `span`.
pub fn place_of(span: Span) -> Result<Place> {
    Place::of(span).or_else(|error| {
        let retained = lock(&RETAINED);
        let mut places = retained.values().filter_map(Weak::upgrade);
        places.find(|place| place.holds(span)).map(|place| *place).ok_or(error)
    })
}
