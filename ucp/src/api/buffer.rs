//! Which Rust types are buffers.
//!
//! A buffer's bytes stay where they are when it is moved or forgotten, and nothing but the operation
//! that holds it can make a reference to bytes that the operation writes. The traits are sealed by
//! their arguments, so these files are all that has to keep to that.

use std::sync::Arc;
use std::task::Poll;

use bytes::{Bytes, BytesMut};
use ucs::{MemoryKind, Result, Span};
use uct::Pending;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Memory;
use crate::Context;
use crate::raw::{Data, Gate};

/// A buffer that an operation can read.
///
/// These are `Vec<T>`, `String`, `Bytes`, `BytesMut`, `CudaSlice<T>` and [`Memory`]; any of those, a
/// slice, an array or a `str` behind `&`, `&mut`, `Box` or `Arc`; and the layouts [`Part`](crate::Part),
/// [`Strided`](crate::Strided), [`List`](crate::List) and [`Packed`](crate::Packed). `T` is plain data
/// without padding: a number, or a type that derives zerocopy's `IntoBytes` and `Immutable`.
pub trait Source: Send {
    #[doc(hidden)]
    fn data(&mut self, notes: &mut Notes) -> Result<Data>;
}

/// A buffer that an operation can fill, up to its length, not its capacity.
///
/// These are `Vec<T>`, `BytesMut`, `CudaSlice<T>` and [`Memory`]; any of those, a slice or an array
/// behind `&mut` or `Box`; [`Memory`] behind `&` or `Arc`; and the same layouts as for a [`Source`].
/// Any bytes must be a valid `T`: it is a number, or derives zerocopy's `FromBytes`.
pub trait Sink: Send {
    #[doc(hidden)]
    fn room(&mut self, notes: &mut Notes) -> Result<Data>;
}

/// [`Source::data`] or [`Sink::room`].
pub type Describe<B> = fn(&mut B, &mut Notes) -> Result<Data>;

/// What the parts of a buffer say about themselves, beside where they are.
#[derive(Default)]
pub struct Notes {
    pub on_device: bool,
    /// Whether a part is a [`Memory`], which others may be using.
    pub is_shared: bool,
    /// GPU work that must end before the buffer is touched.
    queued: Option<Box<All>>,
}

impl Notes {
    /// Fails for GPU memory in a context that would take it for the host's.
    #[inline(always)]
    pub fn check(&self, context: &Context) -> Result<()> {
        if self.on_device { context.device().map(drop) } else { Ok(()) }
    }

    #[cfg(feature = "any-cuda")]
    pub fn queue(&mut self, work: Box<dyn Pending>) {
        self.queued.get_or_insert_default().0.push(work);
    }

    /// Blocks until the GPU work has ended.
    pub fn wait(self) -> Result<()> {
        self.into_queued().try_for_each(<dyn Pending>::wait)
    }

    pub fn into_queued(self) -> impl Iterator<Item = Box<dyn Pending>> {
        self.queued.into_iter().flat_map(|all| all.0)
    }
}

/// The whole buffer, as the request machine takes it.
#[inline(always)]
pub fn describe<B>(context: &Context, buffer: &mut B, how: Describe<B>) -> Result<Data> {
    let mut notes = Notes::default();
    let data = how(buffer, &mut notes)?;
    notes.check(context)?;
    Ok(match notes.queued {
        Some(all) => data.behind(Gate::new(all)),
        None if notes.on_device => data,
        None => data.with_kind(MemoryKind::Host),
    })
}

#[derive(Default)]
struct All(Vec<Box<dyn Pending>>);

impl Pending for All {
    fn poll(&mut self) -> Poll<Result<()>> {
        while let Some(work) = self.0.last_mut() {
            std::task::ready!(work.poll())?;
            self.0.pop();
        }
        Poll::Ready(Ok(()))
    }
}

/// Contiguous bytes that can be read through a shared reference.
pub trait Readable: Send + Sync {
    fn extent(&self, notes: &mut Notes) -> Result<Span>;
}

/// Contiguous bytes that may be given any value through an exclusive reference.
pub trait Writable: Send {
    fn extent_mut(&mut self, notes: &mut Notes) -> Result<Span>;
}

/// Implements `$trait` for each type, with the same `$body`.
macro_rules! each {
    ($trait:ident for $([$($generics:tt)*] $type:ty),+ => $body:tt) => {
        $(impl<$($generics)*> $trait for $type $body)+
    };
}

/// Elements that can be sent.
pub trait Plain: IntoBytes + Immutable + Send + Sync {}
impl<T: IntoBytes + Immutable + Send + Sync> Plain for T {}

each!(Readable for
    [T: Plain] [T], [T: Plain, const N: usize] [T; N], [T: Plain] Vec<T>,
    [] str, [] String, [] Bytes, [] BytesMut
=> {
    #[inline(always)]
    fn extent(&self, _: &mut Notes) -> Result<Span> {
        Ok(self[..].as_bytes().into())
    }
});

each!(Writable for
    [T: FromBytes + Send] [T], [T: FromBytes + Send, const N: usize] [T; N],
    [T: FromBytes + Send] Vec<T>, [] BytesMut
=> {
    #[inline(always)]
    fn extent_mut(&mut self, _: &mut Notes) -> Result<Span> {
        let elements = &mut self[..];
        let len = size_of_val(elements);
        Ok(Span::new(elements.as_mut_ptr(), len))
    }
});

each!(Source for
    [C: Readable + ?Sized] &C, [C: Readable + ?Sized] &mut C,
    [C: Readable + ?Sized] Box<C>, [C: Readable + ?Sized] Arc<C>,
    [T: Plain] Vec<T>, [B: Send + Sync] Memory<B>,
    [] String, [] Bytes, [] BytesMut
=> {
    #[inline(always)]
    fn data(&mut self, notes: &mut Notes) -> Result<Data> {
        self.extent(notes).map(Data::contiguous)
    }
});

each!(Sink for
    [C: Writable + ?Sized] &mut C, [C: Writable + ?Sized] Box<C>,
    [T: FromBytes + Send] Vec<T>, [B: Send] Memory<B>,
    [] BytesMut
=> {
    #[inline(always)]
    fn room(&mut self, notes: &mut Notes) -> Result<Data> {
        self.extent_mut(notes).map(Data::contiguous)
    }
});

// Nobody has a reference into registered memory, so it can be written while it is shared.
each!(Sink for [B: Sync] &Memory<B>, [B: Send + Sync] Arc<Memory<B>> => {
    fn room(&mut self, notes: &mut Notes) -> Result<Data> {
        self.writable(notes).map(Data::contiguous)
    }
});

/// No bytes.
impl Source for () {
    #[inline(always)]
    fn data(&mut self, _: &mut Notes) -> Result<Data> {
        Ok(Data::empty())
    }
}

/// Room for no bytes.
impl Sink for () {
    fn room(&mut self, notes: &mut Notes) -> Result<Data> {
        self.data(notes)
    }
}
