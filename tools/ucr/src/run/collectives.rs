//! Which of Open MPI's collectives go to UCR's `libucc`.

use std::env::var_os;
use std::ffi::OsString;
use std::path::Path;

use super::parameter_files;

/// Those in which all ranks have one datatype. In the others a rank with a derived type would leave
/// the rest waiting.
const SAFE: &str = "barrier,allreduce,reduce,reduce_scatter,reduce_scatter_block,\
                    ibarrier,iallreduce,ireduce,ireduce_scatter,ireduce_scatter_block";

/// The variables for the parameters that neither the user nor the site has set.
pub fn variables(command: &[OsString], launcher: Option<&Path>) -> Vec<(String, &'static str)> {
    // Under another `pml` a communicator's id can differ among its ranks, which UCC's interface
    // cannot bear.
    let option =
        command.windows(3).rfind(|it| it[0].as_encoded_bytes().ends_with(b"mca") && it[1] == "pml");
    let pml = option.map(|it| it[2].clone()).or_else(|| var_os("OMPI_MCA_pml"));
    let enable = if pml.is_none_or(|it| it == "ucx") { "1" } else { "0" };
    [("coll_ucc_enable", enable), ("coll_ucc_priority", "100"), ("coll_ucc_cts", SAFE)]
        .into_iter()
        .filter(|(parameter, _)| parameter_files::value(parameter, launcher).is_none())
        .map(|(parameter, value)| (format!("OMPI_MCA_{parameter}"), value))
        .filter(|(name, _)| var_os(name).is_none())
        .collect()
}
