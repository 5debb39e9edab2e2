//! `ucr run`: becomes a command, with UCR loaded in place of UCX.
//!
//! MPICH's launcher and `srun` hand the whole environment to every rank. Open MPI sends other hosts
//! only the variables named `OMPI_*`, and its own list of further ones cannot be combined with `-x`.
//! So the settings travel under such names, and Open MPI is told to start each rank through
//! `ucr rank`, which unpacks them and adds the libraries to whatever `LD_PRELOAD` the rank was given.

mod collectives;
mod inherited;
mod parameter_files;
mod watched;

use std::env::{self, var_os};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use ucs::{Launch, OsContext, Result, Settings, error};

use crate::report::Folder;
use crate::tell;

const LIBRARIES: [&str; 5] =
    ["libucp.so.0", "libucs.so.0", "libuct.so.0", "libucc.so.1", "libucm.so.0"];

/// Each value is given to the first of its names, unless the user has set any of them.
///
/// A variable overrides the site's parameter files. So these are only what puts an MPI's messages on
/// its UCX path, and none changes an answer that a program gets. How windows are served is the site's
/// choice, since Open MPI 4.1's `osc/ucx` is broken, and so is `MPIR_CVAR_NOLOCAL`, which tells each of
/// MPICH's ranks that it is alone on its host.
const DEFAULTS: &[(&[&str], &str)] = &[
    (&["OMPI_MCA_pml"], "ucx"),
    // Otherwise Open MPI takes the UCX path only where it finds a Mellanox adapter.
    (&["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (
        &[
            "OMPI_MCA_opal_common_ucx_devices",
            "OMPI_MCA_pml_ucx_devices",
            "OMPI_MCA_osc_ucx_devices",
        ],
        "any",
    ),
    // It needs UCC's active sets and its mapped memory.
    (&["OMPI_MCA_scoll_ucc_enable"], "0"),
    // It calls into UCX's internals.
    (&["OMPI_MCA_coll_hcoll_enable"], "0"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
];

/// What Open MPI 4.1 and 5 put in front of each rank's command line.
const AGENTS: [(&str, &str); 2] = [("OMPI", "orte_fork_agent"), ("PRTE", "odls_base_exec_agent")];
/// The prefix under which a setting travels.
const PACKED: &str = "OMPI_UCR_";
/// Reaches only those ranks that inherit the launcher's whole environment, and so its settings.
const INHERITED: &str = "_UCR_RUN";
const REPORT: &str = "UCR_REPORT_DIR";

/// Run a command with UCR in place of UCX
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr run mpirun -n 4 ./program
  UCX_TLS=tcp,self ucr run mpiexec -n 2 python script.py
  srun -n 64 ucr run ./program
  ucr run --report job.html mpirun -n 4 ./program")]
pub struct Options {
    /// When the job ends, write a page about its traffic to FILE, and the data to FILE.json
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    words: Words,
}

#[derive(clap::Args)]
pub struct Words {
    /// A launcher such as mpirun, or one rank under srun, with its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// Becomes the user's command, unless this process has a report to write after it.
pub fn job(Options { report, words: options }: &Options) -> Result<ExitCode> {
    let first = options.command[0].to_string_lossy();
    if first.starts_with('-') || first.split_once('=').is_some_and(|(name, _)| !name.contains('/'))
    {
        return Err(error!(
            InvalidInput,
            "{first} is no command; variables go before `ucr` and options after a launcher, as in \
             `UCX_TLS=tcp ucr run mpirun -n 2 PROGRAM`"
        ));
    }
    check_settings()?;
    let tool = env::current_exe().os("find the ucr command")?;
    let mut command = Command::new(&options.command[0]);
    command.env("LD_PRELOAD", preload(&tool)?).env(INHERITED, "1");
    for (names, value) in DEFAULTS {
        if names.iter().all(|name| var_os(name).is_none()) {
            command.env(names[0], value);
        }
    }
    let launcher = launcher(options.command[0].as_ref());
    command.envs(collectives::variables(&options.command, launcher.as_deref()));
    for (project, parameter) in AGENTS {
        let name = &format!("{project}_MCA_{parameter}");
        let theirs =
            var_os(name).or_else(|| parameter_files::value(parameter, launcher.as_deref()));
        let mut agent = tool.clone().into_os_string();
        agent.push(" rank");
        let ours = [agent.as_encoded_bytes(), b" "].concat();
        match theirs.filter(|theirs| !theirs.is_empty()) {
            Some(theirs) if theirs == agent || theirs.as_encoded_bytes().starts_with(&ours) => {}
            Some(theirs) => _ = command.env(name, [agent, theirs].join(OsStr::new(" "))),
            None => _ = command.env(name, agent),
        }
    }
    for (name, _) in variables().filter(|(name, _)| name.starts_with(PACKED)) {
        command.env_remove(name);
    }
    for (name, value) in variables().filter(|(name, _)| is_setting(name)) {
        command.env(format!("{PACKED}{name}"), value);
    }
    // Under `srun` each rank has a `ucr run` of its own.
    let launch = Launch::current();
    let among = launch.ranks.filter(|&ranks| ranks > 1);
    if among.is_none() && var_os(Launch::JOB).is_none() {
        command.env(Launch::JOB, format!("ucr-{:016x}", ucs::os::random_id()?));
    }
    let Some(mut folder) = report.as_deref().map(Folder::of).transpose()? else {
        return Ok(become_command(command, options));
    };
    let parts = folder.make()?;
    command.env(REPORT, parts).env(format!("{PACKED}{REPORT}"), parts);
    if among.is_some() && launch.rank != Some(0) {
        return Ok(become_command(command, options));
    }
    folder.claim()?;
    inherited::keep_signals(&mut command);
    let status = match watched::run(command.args(&options.command[1..])) {
        Ok(status) => status,
        Err(error) => {
            folder.clear();
            return Ok(not_started(&error, options));
        }
    };
    let others = among.filter(|_| status.success());
    let waited = others.map_or(Ok(()), |ranks| folder.await_ranks(ranks));
    // The job's own status matters more than its report's.
    if let Err(error) = waited.and_then(|()| folder.write(Some(status))) {
        tell(format_args!("no report: {error}"));
    }
    Ok(watched::end_with(status))
}

/// Becomes one rank of an Open MPI job. What `-x` has set stays.
pub fn rank(options: &Words) -> Result<ExitCode> {
    let tool = env::current_exe().os("find the ucr command")?;
    let mut command = Command::new(locate(options.command[0].as_ref()));
    command.arg0(&options.command[0]).env("LD_PRELOAD", preload(&tool)?);
    if var_os(INHERITED).is_none() {
        for (packed, value) in variables() {
            if let Some(name) = packed.strip_prefix(PACKED).filter(|name| var_os(name).is_none()) {
                command.env(name, value);
            }
        }
    }
    Ok(become_command(command, options))
}

fn variables() -> impl Iterator<Item = (String, OsString)> {
    env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
}

fn is_setting(name: &str) -> bool {
    let name = ["MPI_", "OSHMEM_"].iter().find_map(|it| name.strip_prefix(it)).unwrap_or(name);
    name.starts_with("UCX_") || name.starts_with("UCR_")
}

fn runs(path: &Path) -> bool {
    path.is_file() && nix::unistd::access(path, nix::unistd::AccessFlags::X_OK).is_ok()
}

fn on_path(program: &Path) -> Option<PathBuf> {
    env::split_paths(&var_os("PATH")?).map(|directory| directory.join(program)).find(|it| runs(it))
}

/// Open MPI, unlike a shell, looks for a program in the working directory after the search path.
fn locate(program: &Path) -> PathBuf {
    if on_path(program).is_none() && runs(program) {
        Path::new(".").join(program)
    } else {
        program.into()
    }
}

/// The launcher that the command is, or else the one that a script would find.
fn launcher(command: &Path) -> Option<PathBuf> {
    let names = ["mpirun", "mpiexec", "oshrun", "shmemrun", "orterun", "prterun"];
    match command.file_stem().is_some_and(|stem| names.iter().any(|name| stem == *name)) {
        true if command.components().count() > 1 => Some(command.into()),
        true => on_path(command),
        false => on_path(names[0].as_ref()),
    }
}

/// The user's `LD_PRELOAD` followed by UCR's libraries. Sanitizers and profilers need to be first.
fn preload(tool: &Path) -> Result<OsString> {
    let prefix = tool.ancestors().nth(2).unwrap_or(Path::new("/"));
    let libraries = LIBRARIES.map(|name| prefix.join("lib/ucr").join(name));
    if let Some(missing) = libraries.iter().find(|library| !library.is_file()) {
        return Err(error!(
            Unsupported,
            "{} is missing; in UCR's source directory run `contrib/install PREFIX`, then use \
             `PREFIX/bin/ucr run`",
            missing.display()
        ));
    }
    let is_separator = |byte: &u8| b" :".contains(byte);
    if prefix.as_os_str().as_encoded_bytes().iter().any(is_separator) {
        return Err(error!(
            Unsupported,
            "LD_PRELOAD cannot name a path with a space or a colon, as {prefix:?} has; install UCR \
             elsewhere with `contrib/install PREFIX`"
        ));
    }
    let mut list = var_os("LD_PRELOAD").unwrap_or_default();
    for library in libraries.map(PathBuf::into_os_string) {
        if !list.as_encoded_bytes().split(is_separator).any(|it| it == library.as_encoded_bytes()) {
            list.push(if list.is_empty() { "" } else { ":" });
            list.push(library);
        }
    }
    Ok(list)
}

/// Returns only if the command cannot be started, with the status that a shell would give.
fn become_command(mut command: Command, options: &Words) -> ExitCode {
    inherited::keep_signals(&mut command);
    not_started(&command.args(&options.command[1..]).exec(), options)
}

fn not_started(error: &io::Error, options: &Words) -> ExitCode {
    tell(format_args!("cannot run {}: {error}", options.command[0].display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Refuses settings that are wrong on any host. The ranks' hosts may have devices that this one
/// lacks, as on a login node, and the ranks will say what they run on.
fn check_settings() -> Result<()> {
    let mut settings = Settings::from_environment()?;
    settings.set("UCX_LOG_LEVEL", "error")?;
    let Err(error) = ucp::Context::with_settings(settings.clone()) else { return Ok(()) };
    settings.transports.listed.push("tcp".into());
    ucp::Context::with_settings(settings).map(drop).map_err(|_| error)
}
