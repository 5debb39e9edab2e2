//! Contexts and each thread's stack of them.
//!
//! Handles are reused at once and ids never are. A device's primary context keeps its handle
//! across resets. Streams, events, allocations and registrations die with their context.

use crate::address_space::{Kind, Region};
use crate::device::{self, Devices};
use crate::driver::{Driver, Guard, Handle, driver};
use crate::engine;
use crate::id::Ids;
use crate::status::{Error, Out, Outcome, require};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;

const FIRST_PRIMARY: Handle = 0xc000_0000;
const FIRST_CREATED: Handle = 0xc000_1000;
/// The free device memory that a context needs to start. Unlike a real one, it keeps none.
const ROOM: usize = 256 << 20;
const SYNC_MEMOPS: u32 = 0x80;

struct Context {
    id: usize,
    ordinal: i32,
    flags: u32,
    legacy_stream: Handle,
    /// Ids of the contexts whose memory this one has enabled access to.
    peers: BTreeSet<usize>,
}

#[derive(Default)]
struct Primary {
    retained: usize,
    flags: u32,
}

thread_local! {
    // Never dropped, because exit handlers call the driver after thread-local destructors have run.
    static STACK: ManuallyDrop<RefCell<Vec<Handle>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn stack<T>(visit: impl FnOnce(&mut Vec<Handle>) -> T) -> T {
    STACK.with(|stack| visit(&mut stack.borrow_mut()))
}

fn top() -> Handle {
    stack(|stack| stack.last().copied().unwrap_or(0))
}

#[derive(Default)]
pub struct Contexts {
    live: BTreeMap<Handle, Context>,
    primaries: [Primary; device::COUNT],
    /// The contexts in which a thread is freeing memory or loading a module.
    held: Vec<Handle>,
}

impl Contexts {
    /// The calling thread's context, which is alive.
    pub fn current(&self) -> Outcome<Handle> {
        require(top() != 0, Error::InvalidContext)?;
        self.get(top()).map(|_| top())
    }

    pub fn current_ordinal(&self) -> Outcome<i32> {
        Ok(self.ordinal(self.current()?))
    }

    pub fn current_syncs_memops(&self) -> bool {
        self.current().is_ok_and(|handle| self.live[&handle].flags & SYNC_MEMOPS != 0)
    }

    pub fn ordinal(&self, handle: Handle) -> i32 {
        self.live[&handle].ordinal
    }

    pub fn legacy_stream(&self, handle: Handle) -> Handle {
        self.live[&handle].legacy_stream
    }

    /// Whether the kernels of a live context can read and write `region`.
    pub fn reaches(&self, handle: Handle, region: &Region) -> bool {
        let Context { ordinal, peers, .. } = &self.live[&handle];
        let is_peer = self.get(region.context).is_ok_and(|owner| peers.contains(&owner.id));
        match region.kind {
            Kind::Pinned | Kind::Registered | Kind::Managed | Kind::Mapped { .. } => true,
            Kind::Pool | Kind::Device => region.ordinal == *ordinal || is_peer,
            Kind::Imported(_) => region.context == handle,
        }
    }

    pub fn hold(&mut self, handle: Handle) {
        self.held.push(handle);
    }

    pub fn release_hold(&mut self, handle: Handle) {
        self.held.retain(|&held| held != handle);
    }

    pub fn is_any_held(&self, handles: &[Handle]) -> bool {
        self.held.iter().any(|held| handles.contains(held))
    }

    fn is_live(&self, handle: Handle) -> bool {
        self.live.contains_key(&handle)
    }

    fn get(&self, handle: Handle) -> Outcome<&Context> {
        self.live.get(&handle).ok_or(Error::ContextIsDestroyed)
    }

    fn named_or_current(&self, handle: Handle) -> Outcome<Handle> {
        if handle == 0 { self.current() } else { self.get(handle).map(|_| handle) }
    }

    fn current_mut(&mut self) -> Outcome<&mut Context> {
        let handle = self.current()?;
        Ok(self.live.get_mut(&handle).unwrap())
    }

    fn primary(&mut self, devices: &Devices, ordinal: i32) -> Outcome<(Handle, &mut Primary)> {
        devices.physical(ordinal)?;
        Ok((FIRST_PRIMARY + 16 * ordinal as usize, &mut self.primaries[ordinal as usize]))
    }

    /// Returns the new context's legacy stream.
    fn add(&mut self, ids: &mut Ids, handle: Handle, ordinal: i32, flags: u32) -> Handle {
        let (id, legacy_stream, peers) = (ids.next(), ids.next(), BTreeSet::new());
        self.live.insert(handle, Context { id, ordinal, flags, legacy_stream, peers });
        legacy_stream
    }
}

fn open(driver: &mut Driver, handle: Handle, ordinal: i32, flags: u32) -> Outcome {
    let physical = driver.devices.physical(ordinal)?;
    require(driver.ledger.available(physical) >= ROOM, Error::OutOfMemory)?;
    let legacy_stream = driver.contexts.add(&mut driver.ids, handle, ordinal, flags);
    driver.streams.add(legacy_stream, handle, 0);
    Ok(())
}

fn create(result: Out<Handle>, flags: u32, ordinal: i32) -> Outcome {
    let mut driver = driver()?;
    let mut handles = (FIRST_CREATED..).step_by(16);
    let handle = handles.find(|&handle| !driver.contexts.is_live(handle)).unwrap();
    open(&mut driver, handle, ordinal, flags)?;
    stack(|stack| stack.push(handle));
    result.set(handle)
}

fn destroy(driver: Guard, handle: Handle) {
    let driver = &mut *engine::finish_context(driver, handle);
    driver.contexts.live.remove(&handle);
    driver.streams.remove_all_of(handle);
    driver.events.remove_all_of(handle);
    driver.space.release_regions_of(&mut driver.ledger, handle);
}

fn synchronize(handle: Handle) -> Outcome {
    let mut driver = driver()?;
    let handle = driver.contexts.named_or_current(handle)?;
    driver.streams.spoil_captures_in(handle)?;
    drop(engine::finish_context(driver, handle));
    Ok(())
}

export! {
    fn cuDevicePrimaryCtxRetain(result: Out<Handle>, ordinal: i32) {
        let driver = &mut *driver()?;
        let (handle, primary) = driver.contexts.primary(&driver.devices, ordinal)?;
        let flags = primary.flags;
        if !driver.contexts.is_live(handle) {
            open(driver, handle, ordinal, flags)?;
        }
        driver.contexts.primary(&driver.devices, ordinal)?.1.retained += 1;
        result.set(handle)
    }
    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        let mut driver = driver()?;
        let Driver { contexts, devices, .. } = &mut *driver;
        let (handle, primary) = contexts.primary(devices, ordinal)?;
        primary.retained = primary.retained.checked_sub(1).ok_or(Error::InvalidContext)?;
        if primary.retained == 0 {
            destroy(driver, handle);
        }
        Ok(())
    }
    fn cuDevicePrimaryCtxReset_v2(ordinal: i32) {
        let mut driver = driver()?;
        let Driver { contexts, devices, .. } = &mut *driver;
        let (handle, primary) = contexts.primary(devices, ordinal)?;
        primary.flags = 0;
        destroy(driver, handle);
        Ok(())
    }
    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        let Driver { contexts, devices, .. } = &mut *driver()?;
        let (handle, primary) = contexts.primary(devices, ordinal)?;
        flags.set(primary.flags)?;
        active.set(contexts.is_live(handle).into())
    }
    fn cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, flags: u32) {
        let Driver { contexts, devices, .. } = &mut *driver()?;
        let (handle, primary) = contexts.primary(devices, ordinal)?;
        primary.flags = flags;
        contexts.live.entry(handle).and_modify(|context| context.flags = flags);
        Ok(())
    }

    fn cuCtxCreate_v2(result: Out<Handle>, flags: u32, ordinal: i32) {
        create(result, flags, ordinal)
    }
    fn cuCtxCreate_v3(
        result: Out<Handle>,
        _affinity: usize,
        _count: i32,
        flags: u32,
        ordinal: i32,
    ) {
        create(result, flags, ordinal)
    }
    fn cuCtxCreate_v4(result: Out<Handle>, _parameters: usize, flags: u32, ordinal: i32) {
        create(result, flags, ordinal)
    }
    fn cuCtxDestroy_v2(handle: Handle) {
        let driver = driver()?;
        require(handle >= FIRST_CREATED, Error::InvalidContext)?;
        driver.contexts.get(handle)?;
        destroy(driver, handle);
        stack(|stack| stack.pop_if(|top| *top == handle));
        Ok(())
    }

    fn cuCtxPushCurrent_v2(handle: Handle) {
        drop(driver()?);
        require(handle != 0, Error::InvalidValue)?;
        stack(|stack| stack.push(handle));
        Ok(())
    }
    fn cuCtxPopCurrent_v2(result: Out<Handle>) {
        drop(driver()?);
        result.set_if_wanted(stack(Vec::pop).ok_or(Error::InvalidContext)?)
    }
    fn cuCtxSetCurrent(handle: Handle) {
        drop(driver()?);
        stack(|stack| {
            stack.pop();
            stack.extend((handle != 0).then_some(handle));
        });
        Ok(())
    }
    fn cuCtxGetCurrent(result: Out<Handle>) {
        drop(driver()?);
        result.set(top())
    }

    fn cuCtxGetDevice(result: Out<i32>) {
        result.set(driver()?.contexts.current_ordinal()?)
    }
    fn cuCtxGetDevice_v2(result: Out<i32>, handle: Handle) {
        let contexts = &driver()?.contexts;
        result.set(contexts.ordinal(contexts.named_or_current(handle)?))
    }
    fn cuCtxGetId(handle: Handle, result: Out<usize>) {
        let contexts = &driver()?.contexts;
        result.set(contexts.live[&contexts.named_or_current(handle)?].id)
    }
    fn cuCtxGetApiVersion(handle: Handle, result: Out<u32>) {
        driver()?.contexts.named_or_current(handle)?;
        result.set(3020)
    }
    fn cuCtxGetFlags(result: Out<u32>) {
        result.set(engine::entered()?.contexts.current_mut()?.flags)
    }
    fn cuCtxSetFlags(flags: u32) {
        let mut driver = engine::entered()?;
        if flags & !driver.contexts.current_mut()?.flags & SYNC_MEMOPS != 0 {
            let context = driver.contexts.current()?;
            driver.streams.spoil_captures_in(context)?;
            driver = engine::finish_holding(driver, context);
        }
        driver.contexts.current_mut()?.flags = flags;
        Ok(())
    }
    fn cuCtxSetLimit(_limit: u32, _value: usize) {
        driver()?.contexts.current().map(drop)
    }
    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        driver()?.contexts.current()?;
        least.set_if_wanted(0)?;
        greatest.set_if_wanted(-5)
    }
    fn cuCtxSynchronize() {
        synchronize(0)
    }
    fn cuCtxSynchronize_v2(handle: Handle) {
        synchronize(handle)
    }

    fn cuCtxEnablePeerAccess(peer: Handle, _flags: u32) {
        let mut driver = engine::admitted(engine::entered()?, &[peer]);
        let &Context { id, ordinal, .. } = driver.contexts.get(peer)?;
        let from = driver.devices.physical(driver.contexts.current_ordinal()?)?;
        let to = driver.devices.physical(ordinal)?;
        require(from != to && device::reaches(from, to), Error::PeerAccessUnsupported)?;
        require(driver.contexts.current_mut()?.peers.insert(id), Error::PeerAccessAlreadyEnabled)
    }
    fn cuCtxDisablePeerAccess(peer: Handle) {
        let mut driver = driver()?;
        let id = driver.contexts.get(peer)?.id;
        require(driver.contexts.current_mut()?.peers.remove(&id), Error::PeerAccessNotEnabled)
    }
}
