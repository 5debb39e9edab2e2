//! Explains a log that shows no peers: MPICH gives its network module only the traffic between hosts.

use std::env;
use std::sync::Once;

/// Every name that MPICH reads for the setting which sends a host's own traffic that way too.
fn no_local() -> impl Iterator<Item = String> {
    let prefixes = ["MPICH", "MPIR_PARAM", "MPIR_CVAR"];
    ["NO_LOCAL", "NOLOCAL"]
        .into_iter()
        .flat_map(move |name| prefixes.map(|it| format!("{it}_{name}")))
}

pub fn is_loaded() -> bool {
    crate::loader::process_defines("MPIR_Err_create_code")
}

/// Says so once, if this process is one of MPICH's ranks and may have neighbours.
pub fn explain_local_traffic() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let is_on = |value: String| ["1", "yes", "true", "on"].contains(&&*value.to_lowercase());
        let through_ucr = no_local().filter_map(|name| env::var(name).ok()).last().is_some_and(is_on);
        // Only MPICH's own launcher gives the count.
        let alone = env::var("MPI_LOCALNRANKS").is_ok_and(|count| count == "1");
        if !through_ucr && !alone && is_loaded() {
            ucs::log!(
                Info,
                "MPICH keeps the traffic within a host to its own shared memory; \
                 MPIR_CVAR_NOLOCAL=1 gives it to UCR, but tells each rank that it is alone on its host"
            );
        }
    });
}
