//! The `ucr` command.

mod ask;
mod diagnosis;
mod info;
mod inspect;
mod perf;
mod report;
mod run;
mod survey;
mod top;
mod words;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use ucs::settings::Value;
use ucs::{OsContext, Result};

/// Unified Communication in Rust: messages and remote memory for host and GPU buffers
#[derive(Parser)]
#[command(name = "ucr", version)]
#[command(after_help = "Examples:
  ucr info                        what works on this machine, and why the rest does not
  ucr perf                        measure every usable transport
  ucr run mpirun -n 4 ./program   run an MPI job on UCR
  ucr inspect                     why a job hangs")]
enum Command {
    Info(info::Options),
    Perf(perf::Options),
    Run(run::Options),
    Inspect(inspect::Options),
    Top(top::Options),
    Report(report::Options),
    /// Print a script that completes this command's words in a shell
    #[command(after_help = "Examples:
  ucr completions bash >~/.local/share/bash-completion/completions/ucr
  ucr completions fish >~/.config/fish/completions/ucr.fish")]
    Completions {
        /// The shell that the script is for
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// What `ucr perf` starts as its peer
    #[command(hide = true)]
    Peer {
        processor: Option<usize>,
    },
    /// What Open MPI starts in place of each rank
    #[command(hide = true)]
    Rank(run::Words),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Info(options) => info::show(&options).map(|()| ExitCode::SUCCESS),
        Command::Perf(options) => perf::measure(&options).map(|()| ExitCode::SUCCESS),
        Command::Run(options) => run::job(&options),
        Command::Inspect(options) => inspect::show(&options).map(|()| ExitCode::SUCCESS),
        Command::Top(options) => top::watch(options).map(|()| ExitCode::SUCCESS),
        Command::Report(options) => report::write(&options).map(|()| ExitCode::SUCCESS),
        Command::Completions { shell } => {
            // The generator would offer the hidden commands too.
            let (all, mut script) = (Command::command(), Vec::new());
            let shown = all.get_subcommands().filter(|command| !command.is_hide_set());
            let shown = clap::Command::new("ucr").subcommands(shown);
            let mut shown = shown.version(env!("CARGO_PKG_VERSION"));
            clap_complete::generate(shell, &mut shown, "ucr", &mut script);
            print(String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
        Command::Peer { processor } => perf::serve_parent(processor),
        Command::Rank(options) => run::rank(&options),
    };
    result.unwrap_or_else(|error| {
        tell(error);
        ExitCode::FAILURE
    })
}

/// Prints a line. A reader that has seen enough, such as `head`, ends the command quietly.
fn print(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        result => result.os("write the output"),
    }
}

/// Prints a line on stderr.
fn tell(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "ucr: {line}");
}

/// Reads an argument in the forms that a setting of its type takes.
fn setting<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text.trim()).ok_or_else(|| format!("expected {}", T::FORMS))
}
