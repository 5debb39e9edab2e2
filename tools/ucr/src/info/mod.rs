//! `ucr info`: what works on this machine, how it would be used, and why the rest does not.
//!
//! The facts are gathered once, as JSON, and the text is made from that, so the two cannot differ.

mod algorithms;
mod facts;
mod text;
mod tree;

use ucp::Context;
use ucs::Result;

use crate::print;

/// Show transports, devices, settings and the choice of protocols, and why anything is unavailable
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr info
  UCX_TLS=tcp UCX_RNDV_THRESH=64k ucr info    see what these settings would do
  ucr info --json")]
pub struct Options {
    /// Print one JSON object, which also has the tables for a worker that sends to itself and for
    /// managed memory
    #[arg(long)]
    json: bool,
    /// Show the collectives' algorithms for so many ranks of this host, and for as many hosts
    #[arg(short = 'n', long, default_value_t = 8, value_parser = 2..=1 << 20)]
    ranks: i64,
}

pub fn show(options: &Options) -> Result<()> {
    let facts = facts::gather(&Context::new()?, options.ranks as usize)?;
    print(if options.json { format!("{facts:#}") } else { text::describe(&facts).join("\n") })
}
