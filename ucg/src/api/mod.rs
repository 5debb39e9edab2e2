//! A group's collectives on slices and GPU slices: a thin, safe layer over
//! [`collective`](crate::collective).

mod arguments;
mod buffer;
mod operation;
mod request;

pub use self::arguments::Arguments;
pub use self::buffer::{InPlace, Input, Output};
pub use self::operation::Collective;
pub use self::request::Request;
use crate::Group;
use crate::collective::{Element, Kind, Op};

impl Group {
    /// Ends when every rank has started it. Unlike [`Group::barrier`] it need not block, and has no
    /// time limit.
    pub fn synchronize(&self) -> Collective<'_, InPlace, Vec<u8>> {
        Collective::new::<u8>(self.team(), Arguments::new::<u8>(Kind::Barrier), InPlace, Vec::new())
    }

    /// Fills every rank's `buffer` from the `root`'s.
    pub fn broadcast<T: Element, O: Output<T>>(
        &self,
        root: usize,
        buffer: O,
    ) -> Collective<'_, InPlace, O> {
        Collective::new(self.team(), Arguments::new::<T>(Kind::Broadcast).at(root), InPlace, buffer)
    }
}

macro_rules! collectives {
    ($($(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty => $setter:ident),*) is $kind:ident;)+) => {
        impl Group {$(
            $(#[$doc])+
            pub fn $name<T: Element, I: Input<T>, O: Output<T>>(
                &self,
                $($argument: $type,)*
                input: I,
                output: O,
            ) -> Collective<'_, I, O> {
                Collective::new(self.team(), Arguments::new::<T>(Kind::$kind)$(.$setter($argument))*, input, output)
            }
        )+}
    };
}

collectives! {
    /// Combines the ranks' inputs, element by element, into the `root`'s output. The other outputs
    /// are not used.
    reduce(root: usize => at, op: Op => by) is Reduce;
    /// Combines the ranks' inputs, element by element, into every output. All get the same bits.
    all_reduce(op: Op => by) is AllReduce;
    /// Combines the ranks' inputs, which have a block for each rank, and gives each its block of
    /// the result.
    reduce_scatter(op: Op => by) is ReduceScatter;
    /// Puts each rank's input in its block of the `root`'s output. The other outputs are not used.
    gather(root: usize => at) is Gather;
    /// Gives each rank its block of the `root`'s input. The other inputs are not used.
    scatter(root: usize => at) is Scatter;
    /// Puts each rank's input in its block of every output.
    all_gather_into() is AllGather;
    /// Puts block `j` of rank `i`'s input in block `i` of rank `j`'s output.
    all_to_all() is AllToAll;
}
