//! The `ucr` command.

mod run;

use std::process::ExitCode;

use clap::Parser;

/// Unified Communication in Rust: messages and remote memory for host and GPU buffers.
#[derive(Parser)]
#[command(name = "ucr", version)]
enum Command {
    Run(run::Options),
    /// What Open MPI starts in place of each rank.
    #[command(hide = true)]
    Rank(run::Options),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(options) => run::job(&options),
        Command::Rank(options) => run::rank(&options),
    };
    result.unwrap_or_else(|error| {
        eprintln!("ucr: {error}");
        ExitCode::FAILURE
    })
}
