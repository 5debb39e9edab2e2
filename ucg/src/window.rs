//! Symmetric windows: memory of one size on every rank, in which an offset means the same place.

use std::fmt;
use std::sync::Arc;

use ucp::{Memory, RemoteKey, Rights};
use ucr_cuda::Gpu;
use ucs::os::Mapping;
use ucs::{MemoryKind, Result, Span, error, lock};
use zerocopy::{FromBytes, IntoBytes};

use crate::Group;
use crate::directory::Entry;
use crate::layout::{DeviceWindow, WINDOW_BITS, slot_of};
use crate::packing::{garbled, pack, unpack_exactly};
use crate::reach::{self, Reach, Site};

/// This rank's part of a window, and its view of the others'.
///
/// Drop it once this rank's kernels are done with it. Its own puts then still arrive. A peer that has
/// mapped it keeps the memory alive for its own pointers and kernels, and any other later access fails.
pub struct Window {
    pub(crate) entry: Arc<Entry>,
    pub(crate) group: Group,
}

/// This rank's memory, before the others know of it.
struct Own {
    memory: Memory,
    gpu: Option<Gpu>,
    site: Site,
}

impl Group {
    /// Collectively makes a window of `size` zeroed bytes. GPU memory is on the calling thread's current
    /// GPU, else on the first. Its address is a multiple of 4096.
    pub fn window(&self, size: usize, kind: MemoryKind) -> Result<Window> {
        let _making = lock(&self.0.making);
        self.make_window(size, kind)
    }

    /// Fails if a setting forbids windows of this kind.
    pub(crate) fn check_allowed(&self, kind: MemoryKind) -> Result<()> {
        let settings = self.context().settings();
        match kind {
            _ if !settings.windows => {
                Err(error!(InvalidUsage, "windows and communicators are off (UCR_WINDOWS=n)"))
            }
            MemoryKind::Host => Ok(()),
            _ if !settings.cuda_vmm => Err(error!(
                InvalidUsage,
                "GPU windows and device communicators are off (UCR_CUDA_VMM=n)"
            )),
            MemoryKind::Cuda => self.context().device().map(drop),
            MemoryKind::CudaManaged => {
                Err(error!(InvalidInput, "a window is in host memory or in plain GPU memory"))
            }
        }
    }

    fn allocate(&self, size: usize, kind: MemoryKind) -> Result<Own> {
        self.check_allowed(kind)?;
        if !(1..1 << WINDOW_BITS).contains(&size) {
            return Err(error!(
                InvalidInput,
                "a window has at least a byte and less than 1 TiB, not {size} bytes"
            ));
        }
        let gpu = (kind == MemoryKind::Cuda).then(Gpu::current).transpose()?;
        let (context, site) = (self.context(), Site::here(self, gpu.as_ref())?);
        // SAFETY: the registration keeps what owns the memory, and no reference to its bytes is ever made.
        let memory = unsafe {
            let private = |span| context.register_span(span, Rights::all());
            match &gpu {
                None if site.is_open() => context.allocate(size, kind, Rights::all())?,
                None => {
                    let pages = Mapping::private(size)?;
                    context.adopt(private(pages.span())?, pages)
                }
                Some(gpu) => {
                    self.0.directory.settle_on(gpu, context, self.size())?;
                    let chunk = gpu.allocate(size)?;
                    let registration = match site.is_open() {
                        true => context.register_exported(chunk.span(), chunk.export()?),
                        false => private(chunk.span()),
                    };
                    context.adopt(registration?, chunk)
                }
            }
        };
        Ok(Own { memory, gpu, site })
    }

    pub(crate) fn make_window(&self, size: usize, kind: MemoryKind) -> Result<Window> {
        let (steps, directory, rank) = (&self.0.steps, &self.0.directory, self.rank());
        let what = format!("the making of a window of {size} bytes of {kind} memory");
        let (own, offers) = steps.agree_on(&what, self.allocate(size, kind), |own| {
            pack([&own.memory.key().to_bytes(), own.site.as_bytes(), &directory.taken()])
        })?;
        let offers = offers.iter().map(|it| unpack_exactly(it)).collect::<Result<Vec<[_; 3]>>>()?;
        let keys =
            offers.iter().map(|it| RemoteKey::from_bytes(it[0])).collect::<Result<Vec<_>>>()?;
        let sites = offers.iter().map(|it| Site::read_from_bytes(it[1]).map_err(|_| garbled()));
        let sites = sites.collect::<Result<Vec<_>>>()?;
        let origin = directory.next_origin(offers.iter().map(|it| it[2]))?;

        let (gpu, known) = (own.gpu.as_ref(), directory.reach(kind));
        let mapped = reach::map_peers(self, gpu, &sites, &keys, known.get());
        let (mapped, accounts) =
            steps.agree_on(&what, mapped, |it| reach::account(rank, gpu, &sites, it))?;
        let found = Reach::new(rank, &sites, &accounts)?;
        let reach = known.get_or_init(|| found);

        let (mut addresses, mut backing) = (vec![0; self.size()], Vec::new());
        addresses[rank] = own.memory.span().address as u64;
        for (peer, mapped) in mapped.into_iter().enumerate().filter(|&(peer, _)| reach.mapped[peer])
        {
            if let Some(mapped) = mapped {
                addresses[peer] = mapped.address;
                backing.push(mapped.backing);
            }
        }
        let entry =
            Arc::new(Entry { memory: own.memory, origin, keys, addresses, _backing: backing });
        let window = Window { entry, group: self.clone() };
        steps.agree(&what, directory.insert(&window.entry).map(|()| Vec::new())).map(|_| window)
    }
}

impl Window {
    /// This rank's part: to read and write from the host, or to use as any message's buffer.
    pub fn memory(&self) -> &Memory {
        &self.entry.memory
    }

    /// The part of `peer`, if this process can reach it by load and store: its kernels if this is GPU
    /// memory, else its threads. That is mutual, and the same for all of a group's windows of one kind.
    pub fn peer(&self, peer: usize) -> Result<Option<Span>> {
        self.group.check_peer(peer)?;
        let address = Some(self.entry.addresses[peer]).filter(|&address| address != 0);
        Ok(address.map(|address| Span::new(address as *const u8, self.memory().span().len)))
    }

    /// What a kernel takes as `ucr::Window`. It is valid while this window lives.
    pub fn on_device(&self) -> Result<DeviceWindow> {
        let Entry { memory, origin, .. } = &*self.entry;
        let table =
            self.group.0.directory.on_device.get().filter(|_| memory.kind() == MemoryKind::Cuda);
        let table =
            table.ok_or_else(|| error!(InvalidUsage, "kernels take only windows in GPU memory"))?;
        Ok(DeviceWindow {
            row: table.row(slot_of(*origin)),
            base: memory.span().address as u64,
            origin: *origin,
            bytes: memory.span().len as u64,
            ranks: self.group.size() as u32,
            unused: 0,
        })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.group.0.directory.remove(&self.entry);
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.entry.keys[self.group.rank()]).finish()
    }
}
