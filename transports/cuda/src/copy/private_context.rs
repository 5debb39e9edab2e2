//! Copies that the application's kernels wait for, made in a context of UCR's own.
//!
//! Frameworks make [blocking calls](crate::deferred) at any time, so a kernel that waits for a copy in its
//! own context would wait for ever. Copies in another context go on, unless the driver makes them and the
//! memory belongs to the first context, as `cudaMalloc`'s does. UCR's kernel copies that. Other memory
//! goes by the [copy engines](super::engines), which take no turns with kernels.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ucs::{Result, Span, error, lock};

use super::copier::Copier;
use crate::driver::context::Context;
use crate::driver::pointer::Place;

/// One for each device that has needed one. They are kept for good.
static PRIVATE: Mutex<Vec<Arc<Copier>>> = Mutex::new(Vec::new());
/// The allocations that are copied in them, by id, each with how many hold it so.
static SERVED: Mutex<BTreeMap<u64, (Arc<Copier>, usize)>> = Mutex::new(BTreeMap::new());

/// While it lives, the allocations with these ids are copied in a private context.
pub struct Served(Vec<u64>);

impl Served {
    pub fn new(span: Span) -> Result<Self> {
        let (place, end) = (Place::of(span)?, span.address as u64 + span.len as u64);
        let copier = on_device(place.ordinal)?;
        // Getting to know the application's context could be held up later.
        Copier::of(&place)?;
        if place.is_owned() {
            if !copier.context.reaches(&place, end)? {
                return Err(error!(Unsupported, "UCR's CUDA context cannot reach the GPU memory"));
            }
            copier.kernels.load(&copier.context.bind()?)?;
        }
        let ids: Vec<_> = place.chunks(end).map(|chunk| chunk.id).collect();
        let mut served = lock(&SERVED);
        ids.iter().for_each(|&id| served.entry(id).or_insert((copier.clone(), 0)).1 += 1);
        Ok(Self(ids))
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let mut served = lock(&SERVED);
        for id in &self.0 {
            served.entry(*id).and_modify(|(_, holders)| *holders -= 1);
            served.extract_if(id..=id, |_, (_, holders)| *holders == 0).for_each(drop);
        }
    }
}

/// What copies `place`.
pub fn copier_for(place: &Place) -> Result<Arc<Copier>> {
    let private = lock(&SERVED).get(&place.id).map(|(copier, _)| copier.clone());
    private.map_or_else(|| Copier::of(place), Ok)
}

/// The private context of a device, made on first use.
pub fn on_device(ordinal: i32) -> Result<Arc<Copier>> {
    let mut private = lock(&PRIVATE);
    if let Some(copier) = private.iter().find(|copier| copier.context.ordinal == ordinal) {
        return Ok(copier.clone());
    }
    let copier = Context::private(ordinal).and_then(Copier::new);
    let copier =
        copier.map_err(|error| error.context("cannot make a CUDA context for UCR's copies"))?;
    private.push(copier.clone());
    let bound = copier.context.bind()?;
    copier.context.stream(&bound)?;
    copier.streams.create(&bound)?;
    copier.staging.stock(&bound).map(|()| copier)
}
