//! The Unix sockets on which a worker listens for its own host: an abstract name, and for containers a
//! file in `UCR_SOCKET_DIR`, which a killed process leaves for the next worker to remove.

use std::fs::{self, DirEntry};
use std::io::{self, ErrorKind::ConnectionRefused};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use socket2::SockAddr;
use ucs::{OsContext, Result};

use crate::address::Address;

/// A younger file may be one that `bind` has made and not yet joined to its socket.
const SETTLED: Duration = Duration::from_secs(1);

/// Files name their kernel, as on a shared file system another host's live sockets look dead.
fn prefix(kernel: u64) -> String {
    format!("ucr-{:08x}-", kernel as u32)
}

/// Where the worker at `address` listens: under its abstract name, or in `directory`.
pub fn socket(&Address { id, kernel, .. }: &Address, directory: Option<&Path>) -> Result<SockAddr> {
    let path = directory.map_or(format!("\0ucr-{id:016x}").into(), |directory| {
        directory.join(format!("{}{id:016x}", prefix(kernel)))
    });
    SockAddr::unix(&path).os(format_args!("use {} as a socket (UCR_SOCKET_DIR)", path.display()))
}

/// Removes the files of the workers that died on this `kernel`. Whatever is in doubt stays.
pub fn remove_stale(directory: &Path, kernel: u64) {
    let prefix = prefix(kernel);
    for file in fs::read_dir(directory).into_iter().flatten().flatten() {
        let is_ours = file.file_name().to_string_lossy().starts_with(&prefix);
        if is_ours && is_stale(&file).unwrap_or(false) {
            // Another worker may have been quicker.
            let _ = fs::remove_file(file.path());
        }
    }
}

fn is_stale(file: &DirEntry) -> io::Result<bool> {
    let status = file.metadata()?;
    let is_settled = status.modified()?.elapsed().is_ok_and(|age| age >= SETTLED);
    // A live socket turns a caller of the wrong type away with another error, and its owner sees nothing.
    let is_dead = |error: io::Error| error.kind() == ConnectionRefused;
    Ok(status.file_type().is_socket()
        && is_settled
        && UnixDatagram::unbound()?.connect(file.path()).is_err_and(is_dead))
}
