//! The `ucr` command, run as users run it. All traffic stays on loopback.

mod info;
mod inspect;
mod manual;
mod perf;
mod run;
mod settings;
mod settings_beside_ucx;

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use serde_json::Value;

const TOOL: &str = env!("CARGO_BIN_EXE_ucr");

/// A command that sees none of this environment's settings, nor a stand-in GPU driver.
fn clean(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("UCX_NET_DEVICES", "lo").stdin(Stdio::null());
    command
}

fn ucr(arguments: &str) -> Command {
    let mut command = clean(TOOL);
    command.args(arguments.split_whitespace());
    command
}

/// The output of a command that must succeed.
#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

/// The complaint of a command that must fail without a panic or a signal.
#[track_caller]
fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The item of `list` with this name.
fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    list.as_array().unwrap().iter().find(|item| item["name"] == name)
}

#[test]
fn each_help_has_examples() {
    let help = output(&mut ucr("--help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"perf"), "{help}");
    for command in commands.into_iter().filter(|command| *command != "help").chain([""]) {
        assert_says(&output(ucr(command).arg("--help")), "Examples:\n  ucr");
    }
}

#[test]
fn completions_offer_only_the_commands_that_help_lists() {
    let script = output(&mut ucr("completions Fish"));
    assert!(script.contains(r#"-a "perf""#) && !script.contains(r#"-a "rank""#), "{script}");
}

#[test]
fn a_closed_output_ends_the_command_quietly() {
    for arguments in ["info", "perf --time 1h", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = ucr(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    }
}

#[test]
fn a_bad_setting_is_named_once_by_every_command() {
    for arguments in ["info", "perf", "run true"] {
        for (name, value) in [("UCX_RNDV_THRESH", "lots"), ("UCX_TLS", "nonsense")] {
            let complaint = complaint(ucr(arguments).env(name, value));
            assert_eq!(complaint.matches(name).count(), 1, "{complaint}");
        }
    }
}
