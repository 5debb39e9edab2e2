//! The types of elements, the operations on them, and the code that combines two vectors.

mod kernels;
mod wide;

use std::fmt;

use half::{bf16, f16};
use ucs::{Result, Span, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! datatypes {
    ($($(#[$doc:meta])* $name:ident: $size:literal $(as $type:ty)?,)+) => {
        /// The type of a reduction's elements. A complex number is its real part, then its
        /// imaginary one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Datatype {
            $($(#[$doc])* $name,)+
        }

        impl Datatype {
            /// Every type.
            pub const ALL: [Self; 18] = [$(Self::$name),+];

            /// The bytes in one element.
            #[inline]
            pub fn size(self) -> usize {
                const SIZES: &[u8; 18] = &[$($size),+];
                SIZES[self as usize].into()
            }
        }

        $($(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const DATATYPE: Datatype = Datatype::$name;
            }
        )?)+
    };
}

datatypes! {
    I8: 1 as i8, I16: 2 as i16, I32: 4 as i32, I64: 8 as i64, I128: 16 as i128,
    U8: 1 as u8, U16: 2 as u16, U32: 4 as u32, U64: 8 as u64, U128: 16 as u128,
    F16: 2 as f16, F32: 4 as f32, F64: 8 as f64, Bf16: 2 as bf16,
    /// C's `long double`.
    LongDouble: 16,
    ComplexF32: 8 as Complex<f32>, ComplexF64: 16 as Complex<f64>, ComplexLongDouble: 32,
}

mod sealed {
    pub trait Sealed {}
}

/// What can be reduced: the integers, `f32`, `f64`, the `half` crate's floats, and [`Complex`].
pub trait Element: sealed::Sealed + Copy + FromBytes + IntoBytes + Immutable + Send + Sync {
    /// Its type as a value.
    const DATATYPE: Datatype;
}

/// A complex number, laid out as in C.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

/// How the ranks' elements are combined. Integers wrap, and the logical operations give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op {
    Sum,
    Product,
    Max,
    Min,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitAnd,
    BitOr,
    BitXor,
    /// The sum, divided by the number of ranks. It is not for integers.
    Average,
}

impl Op {
    /// Every operation.
    pub const ALL: [Self; 11] = {
        use Op::*;
        [Sum, Product, Max, Min, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, Average]
    };
}

/// Sets `len` bytes at the first address from the elements at the other two. It may be either of
/// them.
type Kernel = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// An operation on a type that has it.
#[derive(Clone, Copy)]
pub struct Reduction {
    datatype: Datatype,
    op: Op,
    /// Both as one number, which is not zero.
    code: u16,
    kernel: Kernel,
}

impl Reduction {
    /// Fails if the type lacks the operation, as floats lack the logical ones.
    #[inline]
    pub fn new(datatype: Datatype, op: Op) -> Result<Self> {
        match kernels::find(datatype, op) {
            Some(kernel) => {
                Ok(Self { datatype, op, code: (datatype as u16 + 1) << 8 | op as u16, kernel })
            }
            None => Err(error!(Unsupported, "the type {datatype:?} has no operation {op:?}")),
        }
    }

    /// The type.
    #[inline]
    pub fn datatype(&self) -> Datatype {
        self.datatype
    }

    /// The operation.
    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    #[inline(always)]
    pub(super) fn code(&self) -> u16 {
        self.code
    }

    /// Sets `to` from two operands of its length.
    ///
    /// # Safety
    /// All are host memory. `to` is writable, and is either apart from an operand or the same as
    /// it.
    #[inline(always)]
    pub(super) unsafe fn combine(&self, to: Span, first: *const u8, second: *const u8) {
        // SAFETY: passed on to the caller.
        unsafe { (self.kernel)(to.address, first, second, to.len) }
    }

    /// As [`Reduction::combine`], with `count` operands from the first to the last.
    ///
    /// # Safety
    /// As for that.
    #[inline(never)]
    pub(super) unsafe fn fold(&self, to: Span, count: usize, operand: impl Fn(usize) -> *const u8) {
        /// What is summed up at a time, so that it stays in the first cache.
        #[repr(align(64))]
        struct Block {
            _bytes: [u8; 2048],
        }

        let mut block = std::mem::MaybeUninit::<Block>::uninit();
        let partial = block.as_mut_ptr().cast::<u8>();
        for at in (0..to.len).step_by(size_of::<Block>()) {
            let (len, mut sum) = (size_of::<Block>().min(to.len - at), operand(0).wrapping_add(at));
            for index in 1..count {
                // `to` may be a later operand, so it is written last.
                let into = if index + 1 == count { to.address.wrapping_add(at) } else { partial };
                // SAFETY: each has `len` bytes from there, and a block holds whole elements.
                unsafe { (self.kernel)(into, sum, operand(index).wrapping_add(at), len) };
                sum = into;
            }
        }
    }

    /// Turns sums into averages.
    ///
    /// # Safety
    /// `sums` is writable host memory.
    pub(super) unsafe fn divide(&self, sums: Span, ranks: usize) {
        // SAFETY: passed on to the caller.
        unsafe { kernels::divide(self.datatype, sums, ranks) }
    }
}

impl fmt::Debug for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.op, self.datatype)
    }
}
