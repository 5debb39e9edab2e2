//! Recognising memory, and the memory that UCR allocates.

pub mod allocated;
pub mod chunk;
pub mod locate;
pub mod staging;
