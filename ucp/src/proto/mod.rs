//! The protocols that move a message's data, and the choice among them.
//!
//! | Protocol | How the data moves |
//! |---|---|
//! | inline | inside the sending call, from the caller's buffer into the channel, with no request |
//! | eager | as one frame that may be long, ahead of the receive, under credit |
//! | rendezvous | after the match, by a mover, straight from buffer to buffer |
//! | pipelined | after the match, as frames, which one side writes while the other reads |
//! | staged | as pipelined, through pinned host memory at each device buffer |

pub mod counters;
pub mod direct;
pub mod eager;
pub mod pipelined;
pub mod rendezvous;
pub mod report;
pub mod select;
pub mod trial;
