//! `ucr info`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;

use crate::{TOOL, assert_says, clean, json, named, output, ucr};

#[test]
fn settings_show_in_the_transports_the_tables_and_the_list() {
    let changed = [("UCX_TLS", "tcp"), ("UCX_RNDV_THRESH", "2k"), ("UCX_ZCOPY_THRESH", "1")];
    let facts = json(ucr("info").envs(changed));
    assert_eq!(named(&facts["transports"], "tcp").unwrap()["reach"], "network");
    assert_eq!(named(&facts["unusable"], "shm").unwrap()["reason"], "UCX_TLS=tcp leaves it out");
    assert_eq!(named(&facts["settings"], "UCR_PROTOCOLS").unwrap()["changed"], false);
    assert_eq!(facts["ignored"][0], "UCX_ZCOPY_THRESH");

    let text = output(ucr("info").envs(changed));
    assert_says(&text, "* UCX_RNDV_THRESH=2k (default auto)");
    assert_says(&text, "from 2 KiB pipelined (tcp)");
    assert_says(&text, "not rendezvous: ");
    assert_says(&text, "without meaning here: UCX_ZCOPY_THRESH");
}

#[test]
fn it_shows_how_the_collectives_change_their_algorithm_with_the_size() {
    let text = output(&mut ucr("info --ranks 64"));
    let between = text.split("Collectives among 64 hosts").nth(1).unwrap();
    let line = between.lines().find(|it| it.contains("all-reduce")).unwrap();
    assert_says(line, "from 0 B recursive doubling, from ");
    assert_says(line, "recursive halving and doubling");
    assert_says(&text, "a share each in shared memory");
}

#[test]
fn a_low_descriptor_limit_comes_with_its_remedy() {
    let under =
        |limits: &str| output(clean("sh").args(["-c", &format!(r#"{limits} && "$0" info"#), TOOL]));
    let text = under("ulimit -n 200");
    assert_says(&text, "may open 200 descriptors");
    assert_says(&text, "raise `nofile` in /etc/security/limits.conf");
    assert_says(&under("ulimit -Sn 200"), "`ulimit -n $(ulimit -Hn)`");
    assert!(!under("ulimit -Sn 200 && ulimit -n $(ulimit -Hn)").contains("may open"));
}

#[test]
fn an_old_gpu_driver_comes_with_its_remedy() {
    let folder = format!("{}/old-driver", env!("CARGO_TARGET_TMPDIR"));
    let source = "int cuDriverGetVersion(int *version) { *version = 11080; return 0; }";
    let build = r#"mkdir -p "$0" && echo "$1" | cc -shared -fPIC -x c - -o "$0/libcuda.so""#;
    output(clean("sh").args(["-c", build, &folder, source]));
    let text = output(ucr("info").env("LD_LIBRARY_PATH", &folder));
    assert_says(&text, "the driver is for CUDA 11.8; update it to one for CUDA 12.0 or later");
}

/// Has the kernel refuse `process_vm_readv` to the command, as a container's profile does.
fn deny_cross_process_copy(command: &mut Command) -> &mut Command {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes only system calls, and the filter outlives them.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: 4, filter: filter.as_ptr().cast_mut() };
            nix::sys::prctl::set_no_new_privs()?;
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            nix::errno::Errno::result(libc::prctl(libc::PR_SET_SECCOMP, mode, &program))?;
            Ok(())
        })
    }
}

#[test]
fn a_denied_cross_process_copy_is_found_by_trying_it() {
    for arguments in ["info", "perf tag --size 1m --time 0"] {
        let facts = json(deny_cross_process_copy(&mut ucr(arguments)));
        let reason = named(&facts["unusable"], "cma").unwrap()["reason"].as_str().unwrap();
        assert_says(reason, "Operation not permitted");
        assert_says(reason, "ptrace_scope");
    }
}

#[test]
fn cross_process_copy_without_shared_memory_is_unusable() {
    let facts = json(ucr("info").env("UCX_TLS", "tcp,cma"));
    assert!(named(&facts["unusable"], "cma").is_some(), "{facts:#}");
}
