//! `ucr run`, with empty files for the libraries. The `mpi` stage runs real jobs.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{TOOL, assert_says, clean, complaint, output};

struct Prefix(PathBuf);

impl Prefix {
    fn new(name: &str) -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap();
        let prefix = Self(path.join(format!("{name}-{}", std::process::id())));
        fs::create_dir_all(prefix.0.join("bin")).unwrap();
        fs::create_dir_all(prefix.0.join("lib/ucr")).unwrap();
        fs::hard_link(TOOL, prefix.tool()).unwrap();
        prefix.libraries().iter().for_each(|library| fs::write(library, "").unwrap());
        prefix
    }

    fn tool(&self) -> String {
        format!("{}/bin/ucr", self.0.display())
    }

    fn page(&self) -> String {
        format!("{}/job.html", self.0.display())
    }

    fn libraries(&self) -> [String; 5] {
        ["ucp.so.0", "ucs.so.0", "uct.so.0", "ucc.so.1", "ucm.so.0"]
            .map(|it| format!("{}/lib/ucr/lib{it}", self.0.display()))
    }

    fn run(&self, arguments: &[&str]) -> Command {
        let mut command = clean(self.tool());
        command.arg("run").args(arguments);
        command
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

/// What the command, which ends in `env`, prints.
fn environment(command: &mut Command) -> HashMap<String, String> {
    let pair = |line: &str| line.split_once('=').map(|(name, value)| (name.into(), value.into()));
    output(command).lines().filter_map(pair).collect()
}

#[test]
fn it_selects_the_ucx_path_and_keeps_what_the_user_set() {
    let prefix = Prefix::new("defaults");
    let own = [
        ("LD_PRELOAD", "libm.so.6"),
        ("OMPI_MCA_coll_ucc_enable", "1"),
        ("OMPI_MCA_pml_ucx_tls", "tcp"),
        ("OMPI_MCA_orte_fork_agent", "nice"),
        (ucs::Launch::JOB, "outer"),
    ];
    let seen = environment(prefix.run(&["env"]).envs(own));
    assert_eq!(seen["LD_PRELOAD"], format!("libm.so.6:{}", prefix.libraries().join(":")));
    assert_eq!((&*seen["OMPI_MCA_pml"], &*seen["MPIR_CVAR_CH4_NETMOD"]), ("ucx", "ucx"));
    assert_eq!(seen["OMPI_MCA_coll_ucc_enable"], "1");
    for name in ["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_osc", "MPIR_CVAR_NOLOCAL"] {
        assert!(!seen.contains_key(name), "{name}");
    }
    assert_eq!(seen["OMPI_MCA_orte_fork_agent"], format!("{} rank nice", prefix.tool()));

    let twice = environment(prefix.run(&[&prefix.tool(), "run", "env"]).envs(own));
    assert_eq!(twice, seen);
}

#[test]
fn it_turns_on_the_barrier_and_the_reductions_unless_the_user_or_the_site_chose_otherwise() {
    let prefix = Prefix::new("collectives");
    let chosen = |command: &mut Command| {
        let seen = environment(command.env("HOME", &prefix.0));
        ["enable", "priority", "cts"]
            .map(|it| seen.get(&format!("OMPI_MCA_coll_ucc_{it}")).cloned().unwrap_or_default())
    };
    let [enable, priority, list] = chosen(&mut prefix.run(&["env"]));
    assert_eq!([enable, priority], ["1", "100"]);
    assert!(list.contains(",iallreduce,") && !list.contains("bcast"), "{list}");
    assert_eq!(chosen(prefix.run(&["env"]).env("OMPI_MCA_coll_ucc_cts", "bcast"))[2], "bcast");
    assert_eq!(chosen(prefix.run(&["env"]).env("OMPI_MCA_pml", "ob1"))[0], "0");
    assert_eq!(chosen(&mut prefix.run(&["sh", "-c", "env", "--mca", "pml", "ob1"]))[0], "0");

    fs::create_dir(prefix.0.join(".openmpi")).unwrap();
    fs::write(prefix.0.join(".openmpi/mca-params.conf"), "coll_ucc_enable = 0\n").unwrap();
    assert_eq!(chosen(&mut prefix.run(&["env"]))[0], "");
}

#[test]
fn an_agent_in_the_site_s_parameter_file_stays_unless_the_user_s_file_has_one() {
    let prefix = Prefix::new("site");
    let launcher = format!("{}/bin/mpirun", prefix.0.display());
    fs::write(&launcher, "").unwrap();
    let path = format!("{}/bin:/usr/bin:/bin", prefix.0.display());
    fs::set_permissions(launcher, fs::Permissions::from_mode(0o755)).unwrap();
    for (file, agent) in
        [("etc/openmpi-mca-params.conf", "site"), (".openmpi/mca-params.conf", "own")]
    {
        let file = prefix.0.join(file);
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::write(file, format!("orte_fork_agent = {agent} a=b\n# orte_fork_agent = no\n"))
            .unwrap();
        let seen = environment(prefix.run(&["env"]).env("HOME", &prefix.0).env("PATH", &path));
        assert_eq!(seen["OMPI_MCA_orte_fork_agent"], format!("{} rank {agent} a=b", prefix.tool()));
    }
}

#[test]
fn a_launcher_that_is_named_by_a_relative_path_has_its_own_parameter_file() {
    let [named, on_path] = ["named", "on-path"].map(|name| {
        let prefix = Prefix::new(name);
        fs::create_dir(prefix.0.join("etc")).unwrap();
        fs::write(prefix.0.join("etc/openmpi-mca-params.conf"), format!("orte_fork_agent={name}"))
            .unwrap();
        // A file that this process has just written may be too busy to run.
        output(clean("cp").arg("/usr/bin/env").arg(prefix.0.join("bin/mpirun")));
        prefix
    });
    let mut command = named.run(&["./mpirun"]);
    let seen =
        environment(command.current_dir(named.0.join("bin")).env("PATH", on_path.0.join("bin")));
    assert_eq!(seen["OMPI_MCA_orte_fork_agent"], format!("{} rank named", named.tool()));
}

#[test]
fn a_rank_that_gets_only_open_mpi_s_variables_has_the_libraries_and_the_settings() {
    let prefix = Prefix::new("remote");
    let settings = [("UCX_TLS", "tcp, self"), ("UCR_CLOSE_TIMEOUT", "3s")];
    let launcher = environment(prefix.run(&["env"]).envs(settings));
    let (agent, argument) = launcher["PRTE_MCA_odls_base_exec_agent"].split_once(' ').unwrap();
    let mut rank = clean(agent);
    rank.args([argument, "env"]).envs(launcher.iter().filter(|it| it.0.starts_with("OMPI_")));
    let seen = environment(rank.env("LD_PRELOAD", "libm.so.6").env("UCR_CLOSE_TIMEOUT", "4s"));
    assert_eq!(seen["LD_PRELOAD"], format!("libm.so.6:{}", prefix.libraries().join(":")));
    assert_eq!((&*seen["UCX_TLS"], &*seen["UCR_CLOSE_TIMEOUT"]), ("tcp, self", "4s"));
}

#[test]
fn a_transport_that_only_the_ranks_have_is_not_refused() {
    let prefix = Prefix::new("login");
    let seen = environment(prefix.run(&["env"]).env("UCX_TLS", "rc_mlx5"));
    assert_eq!(seen["UCX_TLS"], "rc_mlx5");
}

#[test]
fn arguments_the_exit_code_and_signals_pass() {
    let prefix = Prefix::new("passing");
    for options in [&[][..], &["--report", &prefix.page()]] {
        let run = |arguments: &[&str]| prefix.run(&[options, arguments].concat());
        let printed =
            output(&mut run(&["printf", "%s|", "--help", "--report", "--", "a b", "$HOME", ""]));
        assert_eq!(printed, "--help|--report|--|a b|$HOME||");
        let status = |arguments: &[&str]| run(arguments).output().unwrap().status;
        assert_eq!(status(&["sh", "-c", "exit 42"]).code(), Some(42));
        assert_eq!(status(&["sh", "-c", "kill -TERM $$"]).signal(), Some(15));
        assert_eq!(status(&["sh", "-c", "kill -PIPE $$"]).signal(), Some(13));
        assert_eq!(status(&["no-such-program"]).code(), Some(127));
    }
}

#[test]
fn a_signal_reaches_the_job_that_is_reported_on_and_no_second_job_takes_its_name() {
    let prefix = Prefix::new("reported");
    let script = "trap 'exit 9' TERM; echo; while :; do sleep 0.05; done";
    for (signal, code) in [(Signal::SIGKILL, None), (Signal::SIGTERM, Some(9))] {
        let mut command = prefix.run(&["--report", &prefix.page(), "sh", "-c", script]);
        let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        job.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        assert_says(
            &complaint(&mut prefix.run(&["--report", &prefix.page(), "true"])),
            "another job",
        );
        kill(Pid::from_raw(job.id() as i32), signal).unwrap();
        // The pipe stays open for as long as the job lives.
        assert_eq!(job.wait_with_output().unwrap().status.code(), code);
    }
    assert_says(&fs::read_to_string(prefix.page()).unwrap(), "exit status 9");
    assert!(!Path::new(&(prefix.page() + ".parts")).exists());
    assert_says(&complaint(&mut prefix.run(&["--report", "no/such.html", "true"])), "no/such.html");
}

#[test]
fn a_hang_up_reaches_the_job_when_the_tool_leads_the_session() {
    let prefix = Prefix::new("hang-up");
    let mut options = fs::File::options();
    let terminal = options.read(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx").unwrap();
    let script = "trap 'exit 9' HUP; echo; for _ in $(seq 400); do sleep 0.05; done";
    let mut command = prefix.run(&["--report", &prefix.page(), "sh", "-c", script]);
    let ours = terminal.as_raw_fd();
    // SAFETY: the closure only makes system calls, on a descriptor that is open.
    unsafe {
        command.pre_exec(move || {
            // Under `nohup` it is ignored, and a shell then sets no trap for it.
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            nix::unistd::setsid()?;
            Errno::result(libc::unlockpt(ours))?;
            let theirs = Errno::result(libc::ioctl(ours, libc::TIOCGPTPEER, libc::O_RDWR))?;
            Ok(Errno::result(libc::ioctl(theirs, libc::TIOCSCTTY, 0)).map(drop)?)
        });
    }
    let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    job.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    drop(terminal);
    assert_eq!(job.wait().unwrap().code(), Some(9));
}

#[test]
fn the_folder_of_a_report_is_private_and_follows_no_link() {
    let prefix = Prefix::new("private");
    let (parts, other) = (prefix.0.join("job.html.parts"), prefix.0.join("other"));
    let run =
        || prefix.run(&["--report", &prefix.page(), "sh", "-c", "stat -c %a \"$UCR_REPORT_DIR\""]);
    assert_eq!(output(&mut run()), "700\n");

    fs::create_dir(&other).unwrap();
    fs::write(other.join("lock"), "kept").unwrap();
    symlink(&other, &parts).unwrap();
    assert_says(&complaint(&mut run()), "not a folder of yours");
    assert_says(&complaint(crate::ucr("report").arg(prefix.page())), "not a folder of yours");

    fs::remove_file(&parts).and_then(|()| fs::create_dir(&parts)).unwrap();
    symlink(other.join("lock"), parts.join("lock")).unwrap();
    assert_says(&complaint(&mut run()), "job.html.parts/lock");
    assert_eq!(fs::read_to_string(other.join("lock")).unwrap(), "kept");
    assert_eq!(fs::metadata(&parts).unwrap().permissions().mode() & 0o777, 0o700);

    // Only root can give a folder away.
    if chown(&parts, Some(ucs::os::user() + 1), None).is_ok() {
        assert_says(&complaint(&mut run()), "not a folder of yours");
    }
}

#[test]
fn a_report_replaces_only_a_report() {
    let prefix = Prefix::new("replacing");
    let run = |script: &str| prefix.run(&["--report", &prefix.page(), "sh", "-c", script]);
    for file in [prefix.page(), prefix.page() + ".json"] {
        let write = format!("printf '{{}}' >'{file}'");
        assert!(run(&write).output().unwrap().status.success());
        assert_says(&complaint(&mut run("true")), "is no report");
        assert_eq!(fs::read_to_string(&file).unwrap(), "{}");
        fs::write(&file, "").unwrap();
        for _ in 0..2 {
            output(&mut run("true"));
        }
        assert_says(&fs::read_to_string(&file).unwrap(), "report");
    }
}

#[test]
fn ignored_signals_closed_streams_and_limits_are_inherited() {
    let prefix = Prefix::new("inherited");
    // The higher signals include the C library's own.
    let report = "sed -nE 's/^Sig(Ign|Blk).*(.{7})$/\\1 \\2/p' /proc/self/status; ulimit -n; umask
        for stream in 0 1 2; do if [ -e /proc/$$/fd/$stream ]; then echo $stream; fi; done";
    for setup in [":", "trap '' PIPE HUP", "exec <&- 2>&-", "ulimit -Sn 100; umask 27"] {
        let seen = |words: &[&str]| {
            let start = ["-c", &format!("{setup}; exec \"$@\""), "sh"];
            output(clean("sh").args(start).args(words).args(["sh", "-c", report]))
        };
        for words in [&["run"][..], &["rank"], &["run", "--report", &prefix.page()]] {
            assert_eq!(
                seen(&[&[&*prefix.tool()], words].concat()),
                seen(&[]),
                "{words:?} after {setup}"
            );
        }
    }
}

#[test]
fn an_option_or_a_variable_in_place_of_the_command_is_explained() {
    for arguments in ["run -n 2 true", "run UCX_TLS=tcp true", "run UCR_SOCKET_DIR=/a true"] {
        assert_says(&complaint(&mut crate::ucr(arguments)), "ucr run mpirun -n 2 PROGRAM");
    }
}

#[test]
fn a_missing_library_and_a_space_in_the_prefix_are_refused_with_the_remedy() {
    let prefix = Prefix::new("missing");
    fs::remove_file(&prefix.libraries()[2]).unwrap();
    assert_says(&complaint(&mut prefix.run(&["true"])), "libuct.so.0 is missing; in UCR's source");
    assert_says(&complaint(&mut Prefix::new("with space").run(&["true"])), "path with a space");
}
