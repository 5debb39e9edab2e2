//! The same settings put to UCR and to UCX's own `ucx_info`, which `DEP_OPENMPI` leads to.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use ucs::Settings;
use ucs::settings::TABLE;

use crate::settings::{folder, value};
use crate::{clean, json, named, output, ucr};

fn ucx_info(arguments: &str) -> Command {
    let prefix = std::env::var("DEP_OPENMPI").expect("`./configure-env openmpi` gives DEP_OPENMPI");
    let mut command = clean(format!("{prefix}/bin/ucx_info"));
    // Hooking the allocator would take most of each run.
    command.args(arguments.split(' ')).env("UCX_MEM_EVENTS", "n");
    command
}

/// The rest of the first line that starts with `start`.
fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(start))
}

fn ucx_s_settings() -> impl Iterator<Item = &'static ucs::settings::Description> {
    TABLE.iter().filter(|setting| setting.name.starts_with("UCX_"))
}

/// Every form that one of UCX's parsers takes, at its edges, and some that none does.
const VALUES: &str = "auto AUTO inf INF infinity nan all ^all ^ , y n yes no on off try maybe used \
    0 1 3 010 16 256 65536 4294967296 99999999999999999999 -1 -5 +2 2.5 .5 1e3 1e-3s 3x 3,4 3: 3-4 \
    9-2 0-70000 5-6-7 0x 0x68 0X7fff 0x18001 0xffffz 0x1p3 8b 8bb 8k 8KB 8kbytes 2G 1T -1k +4m \
    5s 5ms 5us 5ns 5msec 5m infs -2s 1e400 intra:1k,inter:inf intra:auto,2 1k,2k inter:-1,8 \
    intra:1:2,3 fatal ERROR Warn diag info debug trace req data async func poll print \
    stdout stderr file: file:x:y a,^b ^a,^b \\a a[1-3]:1 a[3-1] a[1-999] a[ *tag*";

fn ucx_takes(name: &str, text: &str) -> bool {
    let said = ucx_info("-c").env(name, text).output().unwrap();
    !String::from_utf8_lossy(&[said.stdout, said.stderr].concat()).contains("Invalid value")
}

#[test]
#[ignore = "needs UCX, from ./configure-env openmpi"]
fn every_value_that_ucx_takes_is_taken() {
    let mut refused = Vec::new();
    for name in ucx_s_settings().map(|setting| setting.name) {
        let texts = VALUES.split(' ').chain([" 4", "4 ", "4 # four"]);
        for text in texts.filter(|text| Settings::default().set(name, text).is_err()) {
            if ucx_takes(name, text) {
                refused.push(format!("{name}={text}"));
            }
        }
    }
    assert!(refused.is_empty(), "UCX takes these, and UCR does not: {refused:?}");
}

#[test]
#[ignore = "needs UCX, from ./configure-env openmpi"]
fn a_change_to_any_of_ucp_s_settings_is_checked_no_more_strictly_than_by_ucx() {
    let manual = output(&mut ucx_info("-f"));
    let (_, rest) = manual.split_once("# UCP context configuration").unwrap();
    let section = rest.split(" configuration\n#\n\n").next().unwrap();
    let takes = |name: &str, text: &str| Settings::default().set_or_ignore(name, text).is_ok();
    let (mut tried, mut checked) = (HashSet::new(), 0);
    for paragraph in section.split("\n\n") {
        let Some(syntax) = after(paragraph, "# syntax:").map(str::trim) else { continue };
        let (name, default) = after(paragraph, "UCX_").unwrap().split_once('=').unwrap();
        let name = &format!("UCX_{name}");
        assert!(takes(name, default), "{name}={default}");
        let words = syntax.split_once('[').filter(|it| it.0.is_empty() || it.0.ends_with("of: "));
        for word in words.iter().flat_map(|(_, words)| words.trim_end_matches(']').split('|')) {
            assert!(takes(name, word), "{name}={word}");
        }
        // Any text is a string, and the other lists are of pairs or sizes.
        if syntax == "string" || syntax.starts_with("comma") && words.is_none() {
            continue;
        }
        assert!(!takes(name, "bad"), "{name} is not checked");
        checked += 1;
        if tried.insert(words.map_or(syntax, |(kind, _)| kind)) {
            for text in VALUES.split(' ') {
                assert!(takes(name, text) || !ucx_takes(name, text), "UCX takes {name}={text}");
            }
        }
    }
    assert!(checked >= 70, "only {checked} settings were found in:\n{section}");
}

#[test]
#[ignore = "needs UCX, from ./configure-env openmpi"]
fn every_spelling_that_ucx_lists_is_read() {
    let manual = output(&mut ucx_info("-f -a"));
    let names: Vec<_> =
        manual.split([' ', ',', '=', '\n']).filter(|it| it.starts_with("UCX_")).collect();
    for setting in ucx_s_settings() {
        assert!(setting.spellings().all(|it| names.contains(&it) || it.ends_with("_LANES")));
    }
    // A paragraph describes one name, and lists those from which it inherits its value.
    let mut checked = 0;
    for paragraph in manual.split("\n\n") {
        let Some(parents) = after(paragraph, "# inherits:") else { continue };
        let own = paragraph
            .lines()
            .find_map(|line| Some(line.split_once('=')?.0).filter(|it| it.starts_with("UCX_")));
        let Some(own) = own.filter(|it| it.starts_with("UCX_RC_") || it.starts_with("UCX_DC_"))
        else {
            continue;
        };
        let family: Vec<_> = parents.split(',').map(str::trim).chain([own]).collect();
        if let Some(setting) = ucx_s_settings().find(|setting| family.contains(&setting.name)) {
            for name in family {
                let mut settings = Settings::default();
                settings.set(name, "7").unwrap();
                assert_eq!(settings.typed(setting.name), Some("7"), "{name}");
                checked += 1;
            }
        }
    }
    assert!(checked >= 30, "only {checked} spellings were found in:\n{manual}");
}

#[test]
#[ignore = "needs UCX, from ./configure-env openmpi"]
fn a_list_of_transports_keeps_what_it_keeps_in_ucx() {
    let lists = "all ^all ^sysv ^posix ^posix,sysv ^mm ^sm ^shm ^cma ^knem,xpmem ^tcp ^tcp,sm sm mm \
                 shm,tcp posix sysv,tcp rc,self rc,sm ud:aux,tcp ^ib,ud:aux tcp,^sm \\posix,self";
    for list in lists.split(' ') {
        let theirs = output(ucx_info("-p -u t").env("UCX_TLS", list));
        let has = |names: &[&str]| names.iter().any(|name| theirs.contains(&format!(" {name}/")));
        let ours = json(ucr("info").env("UCX_TLS", list));
        let uses = |name| named(&ours["transports"], name).is_some();
        assert_eq!([uses("shm"), uses("tcp")], [has(&["posix", "sysv"]), has(&["tcp"])], "{list}");
    }
}

#[test]
#[ignore = "needs UCX, from ./configure-env openmpi"]
fn a_settings_file_means_what_it_means_to_ucx() {
    let (place, machine) = (folder("sections"), output(&mut ucx_info("-s")));
    let property = |name: &str| after(&machine, &format!("# {name}: ")).unwrap();
    let (vendor, model) = (property("CPU vendor").to_lowercase(), property("CPU model"));
    let text = format!(
        "\u{feff}; a comment\r\nUCX_TLS = tcp,self ; another\r\nUCX_MAX_RNDV_RAILS=3\n\
         [This machine]\nCPU vendor={vendor}\nCPU model = {model}*\nProduct name={}\n\
         UCX_MAX_RNDV_RAILS: 4\nUCX_IB_GID_INDEX=5\n\
         [Another]\nCPU vendor={vendor}\nCPU model=Abacus\nUCX_MAX_RNDV_RAILS=6\nUCX_IB_GID_INDEX=6\n\
         [Any]\n# UCX_TLS=sm\nUCX_TCP_PORT_RANGE=20000-29999\nUCX_PROTO_INFO=y\n",
        property("Product name")
    );
    fs::write(place.join("ucx.conf"), text).unwrap();
    let variables = [("UCX_CONFIG_DIR", place.to_str().unwrap()), ("UCX_PROTO_INFO", "n")];
    let (theirs, ours) =
        (output(ucx_info("-c").envs(variables)), json(ucr("info").envs(variables)));
    for (name, expected) in [
        ("UCX_TLS", "tcp,self"),
        ("UCX_MAX_RNDV_RAILS", "4"),
        ("UCX_IB_GID_INDEX", "5"),
        ("UCX_TCP_PORT_RANGE", "20000-29999"),
        ("UCX_PROTO_INFO", "n"),
    ] {
        assert_eq!(after(&theirs, &format!("{name}=")), Some(expected), "{name} in UCX");
        assert_eq!(value(&ours, name), expected, "{name}");
    }
}
