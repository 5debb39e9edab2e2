//! UCX's settings as sites write them: transports, files, the log and its reports.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{assert_says, clean, complaint, json, named, output, ucr};

/// An empty folder of one test's own.
pub fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("settings").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// What `ucr info` gave as the value of the setting `name`.
pub fn value<'a>(facts: &'a Value, name: &str) -> &'a str {
    named(&facts["settings"], name).unwrap()["value"].as_str().unwrap()
}

/// What a command that must succeed writes to stderr.
#[track_caller]
fn logged(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn ucx_s_names_for_transports_select_the_nearest() {
    for (list, expected) in [
        ("^sysv", "shm tcp"),
        ("^posix,xpmem,knem", "shm tcp"),
        ("^posix,sysv", "tcp"),
        ("^mm", "tcp"),
        ("^ib,ud:aux,gdr_copy", "shm tcp"),
        ("^ud,^dc,^sm", "tcp"),
        ("^all", "shm tcp"),
        ("xpmem,self", "shm"),
        ("rc_x,ud_x:aux,sm,ze_copy,rocm_gdr,gaudi", "shm"),
        ("sm,tcp:aux", "shm"),
        ("srd,self", "tcp"),
    ] {
        let facts = json(ucr("info").env("UCX_TLS", list));
        let used =
            ["shm", "tcp"].into_iter().filter(|it| named(&facts["transports"], it).is_some());
        assert_eq!(Vec::from_iter(used).join(" "), expected, "{list}");
        assert!(named(&facts["transports"], "self").is_some(), "{list}");
    }
    for list in ["sm,pigeon", "^pigeon", "sm,pigeon:aux", "sm,ud:spare"] {
        assert_says(&complaint(ucr("info").env("UCX_TLS", list)), "is not a transport");
    }
}

#[test]
fn a_list_that_leaves_only_self_runs_with_a_warning() {
    assert_says(
        &logged(ucr("info").env("UCX_TLS", "rocm,self")),
        "WARN UCX_TLS=rocm,self leaves no",
    );
    assert_eq!(logged(ucr("info").env("UCX_TLS", "self")), "");
}

#[test]
fn each_settings_file_overrides_those_before_it() {
    let top = folder("order");
    let mut command = ucr("info --json");
    fs::create_dir_all(top.join("ucx/lib")).unwrap();
    fs::write(top.join("ucx/lib/libucs.so.0"), "").unwrap();
    command.env("LD_LIBRARY_PATH", top.join("ucx/lib")).env("HOME", top.join("home"));
    command.env("UCX_CONFIG_DIR", top.join("chosen")).current_dir(&top);
    let level = |command: &mut Command| {
        let facts: Value = serde_json::from_str(&output(command)).unwrap();
        assert_eq!(facts["ignored"], Value::Array(Vec::new()));
        value(&facts, "UCX_IB_SL").to_owned()
    };
    for (place, number) in ["ucx/etc/ucx", "home", "chosen", "."].into_iter().zip(1..) {
        fs::create_dir_all(top.join(place)).unwrap();
        let text = format!("UCX_BCOPY_BW=auto\nUCX_IB_SL={number}\n");
        fs::write(top.join(place).join("ucx.conf"), text).unwrap();
        assert_eq!(level(&mut command), number.to_string(), "{place}");
    }
    assert_eq!(level(command.env("UCX_IB_SL", "9")), "9");
    assert_says(&output(ucr("info").current_dir(&top)), r#"Read from "./ucx.conf""#);
}

#[test]
fn a_fault_in_a_settings_file_is_named_with_the_file() {
    let top = folder("faults");
    fs::write(top.join("ucx.conf"), "# A site's own\nnonsense\nUCX_RC_SL=high\n").unwrap();
    let complaint = complaint(ucr("info").current_dir(&top));
    assert_says(&complaint, r#"line 2 of "./ucx.conf""#);
    assert_says(&complaint, r#""./ucx.conf": UCX_RC_SL="high" is not valid"#);
}

#[test]
fn the_log_goes_to_a_file_whose_name_has_ucx_s_patterns() {
    let top = folder("patterns");
    let mut command = ucr("info");
    command.env("UCX_LOG_LEVEL", "info").env("UCX_LOG_FILE", "file:%h,%p,%e,%i,%u,%c,%t,100%.log");
    let child =
        command.current_dir(&top).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let process = child.id();
    assert_eq!(child.wait_with_output().unwrap().stderr, b"");

    let script = format!(
        r#"host=$(uname -n); cat "${{host%%.*}},{process},ucr,$(id -u),$(id -un 2>&- || :),"{}"#,
        "[0-9][0-9]*,2???-??-??-??-??-??,100%.log"
    );
    let text = output(clean("sh").args(["-c", &script]).current_dir(&top));
    assert_says(&text, &format!(":{process}] UCR INFO running on UCR"));
}

#[test]
fn the_log_takes_a_shared_file_a_stream_or_failing_those_stderr() {
    let top = folder("destinations");
    let command = |destination: &str, level: &str| {
        let mut command = ucr("perf tag -t tcp -s 8 --time 0");
        command.env("UCX_LOG_FILE", destination).env("UCX_LOG_LEVEL", level).current_dir(&top);
        command
    };
    assert_eq!(logged(&mut command("shared", "info")), "");
    let text = fs::read_to_string(top.join("shared")).unwrap();
    assert_eq!(text.matches(" over tcp\n").count(), 2, "{text}");
    assert_says(&output(&mut command("stdout", "info")), "running on UCR");
    assert_says(&logged(&mut command("stderr", "info")), "running on UCR");
    let text = logged(&mut command("missing/log", "info"));
    assert_says(&text, r#"UCX_LOG_FILE: cannot open "missing/log""#);
    assert_says(&text, "running on UCR");
    logged(&mut command("quiet", "warn"));
    assert_eq!(top.read_dir().unwrap().count(), 1);
}

#[test]
fn the_protocols_of_a_connection_are_printed_on_request() {
    let tables = |wanted: &str, level: &str| {
        let mut command = ucr("perf tag -t tcp -s 8 --time 0");
        command.env("UCX_PROTO_INFO", wanted).env("UCX_LOG_LEVEL", level);
        let text = logged(command.env("UCX_RNDV_THRESH", "2k").env("UCX_TLS", "tcp"));
        let lines = text.lines().filter(|it| it.contains("protocols over tcp for host to host: "));
        lines.inspect(|line| assert_says(line, "from 2 KiB: pipelined (tcp)")).count()
    };
    for wanted in ["y", "used", "*tag*HOST*", "*put*"] {
        assert_eq!(tables(wanted, "warn"), 2, "{wanted}: one for each end");
    }
    assert_eq!([tables("auto", "debug"), tables("auto", "info")], [2, 0]);
    assert_eq!([tables("n", "debug"), tables("*cuda*", "warn")], [0, 0]);
}

#[test]
fn ignored_variables_are_named_once_for_a_job() {
    // The command makes several contexts, in two processes.
    let mentions = |variables: &[(&str, &str)]| {
        let mut command = ucr("perf tag -t tcp -s 8 --time 0");
        command.envs([("UCX_ZCOPY_THRESH", "1"), ("UCX_RC_SL", "1"), ("UCX_BCOPY_BW", "auto")]);
        command.envs([("WORLD_SIZE", "4"), ("SLURM_STEP_ID", "0")]);
        let text = logged(command.env("UCX_LOG_LEVEL", "info").envs(variables.iter().copied()));
        text.matches("without meaning here: UCX_BCOPY_BW, UCX_ZCOPY_THRESH\n").count()
    };
    assert_eq!([mentions(&[]), mentions(&[("UCX_LOG_LEVEL", "warn")])], [1, 0]);
    for rank in
        ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "PALS_RANKID", "RANK"]
    {
        assert_eq!([mentions(&[(rank, "0")]), mentions(&[(rank, "1")])], [1, 0], "{rank}");
    }
    assert_eq!(mentions(&[("PMI_RANK", "0"), ("SLURM_PROCID", "3")]), 1);
    assert_eq!(mentions(&[("PMI_RANK", "3"), ("SLURM_PROCID", "0")]), 0);
}
