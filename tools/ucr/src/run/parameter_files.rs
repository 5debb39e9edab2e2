//! Reads Open MPI's parameter files, whose values a variable of `ucr run` would otherwise hide.

use std::env::{self, var_os};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// The value that the files give `parameter`, for the Open MPI that `launcher` belongs to.
pub fn value(parameter: &str, launcher: Option<&Path>) -> Option<OsString> {
    files(launcher).iter().find_map(|file| {
        let text = fs::read_to_string(file).ok()?;
        let mut settings = text.lines().filter_map(|line| line.split_once('='));
        settings.rfind(|(name, _)| name.trim() == parameter).map(|(_, value)| value.trim().into())
    })
}

/// The first to have a parameter decides it.
fn files(launcher: Option<&Path>) -> Vec<PathBuf> {
    let lists = ["OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files"];
    if let Some(list) = lists.into_iter().find_map(|name| env::var(name).ok()) {
        return list.split([',', ':']).map(Into::into).collect();
    }
    let own = [".openmpi/mca-params.conf", ".prte/mca-params.conf"];
    let mut files: Vec<_> =
        env::home_dir().iter().flat_map(|it| own.map(|own| it.join(own))).collect();
    let installed = || Some(launcher?.canonicalize().ok()?.ancestors().nth(2)?.into());
    if let Some(prefix) = var_os("OPAL_PREFIX").map(PathBuf::from).or_else(installed) {
        let folder =
            if prefix == Path::new("/usr") { "/etc/openmpi".into() } else { prefix.join("etc") };
        files.extend(["openmpi-mca-params.conf", "prte-mca-params.conf"].map(|it| folder.join(it)));
    }
    files
}
