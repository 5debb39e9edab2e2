//! Has a C compiler compare every size, offset and constant with UCX's own headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::*;
use crate::services::{GlobalOptions, MEMORY_TYPES};

/// What the compiler says against the facts; nothing if all are true.
fn objections(prefix: &str, facts: &[(String, i128)]) -> String {
    let mut source = String::from("#include <ucr.h>\n#include <ucs/config/global_opts.h>\n");
    source += "#include <ucs/datastruct/string_buffer.h>\n";
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-isystem", &format!("{prefix}/include")])
        .arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8(compiler.wait_with_output().unwrap().stderr).unwrap()
}

#[test]
#[ignore = "needs UCX 1.22's headers: eval \"$(./configure-env openmpi)\""]
fn every_size_offset_and_constant_is_that_of_ucx() {
    let prefix = std::env::var("DEP_OPENMPI").expect("DEP_OPENMPI is set by configure-env");
    let others = [
        ("sizeof(ucs_status_t)", size_of::<Status>()),
        ("sizeof(ucs_global_opts_t)", size_of::<GlobalOptions>()),
        ("offsetof(ucs_global_opts_t, log_component)", 0),
        ("UCS_MEMORY_TYPE_LAST + 1", MEMORY_TYPES),
    ];
    let others = others.map(|(expression, value)| (expression.to_owned(), value as i128));
    assert_eq!(objections(&prefix, &[layouts(), values(), others.into()].concat()), "");

    let wrong = [("sizeof(ucp_dt_iov_t)".to_owned(), 15)];
    assert!(objections(&prefix, &wrong).contains("ucp_dt_iov_t"), "the check cannot fail");
}
