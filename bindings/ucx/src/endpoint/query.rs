//! What can be asked about an endpoint: its name, its transports and their speed.

use std::ffi::c_uint;
use std::fmt::Write;

use ucp::Reach;
use ucs::{MemoryKind::Host, Result};

use super::Endpoint;
use crate::abi::*;
use crate::services::socket;
use crate::status::{boundary, required};

/// Sizes at which a connection takes its path for short messages, and for long ones.
const SAMPLE_SIZES: [usize; 2] = [0, 1 << 30];

impl Endpoint {
    fn name(&self) -> String {
        let peer = || format!("to {}", self.worker().enter().label(self.peer));
        self.name.get().cloned().unwrap_or_else(peer)
    }

    /// Fills the caller's list with the transports that carry host memory.
    ///
    /// # Safety
    /// The list has as many entries as it says, of the size that it says.
    unsafe fn list_transports(&self, list: ucp_transports_t) -> Result<ucp_transports_t> {
        let (worker, entered) = (self.worker(), self.worker().enter());
        let paths = SAMPLE_SIZES.map(|size| entered.path(self.peer, size, Host, Host));
        let mut names =
            paths.into_iter().map(|path| Ok(path?.transport)).collect::<Result<Vec<_>>>()?;
        names.dedup();
        names.truncate(list.num_entries as usize);
        let mut endpoints = worker.endpoints.borrow_mut();
        for (index, &name) in names.iter().enumerate() {
            let mut all = worker.inner.context().transports().iter().map(|it| it.attributes());
            let far = all.any(|it| it.name == name && it.reach == Reach::Network);
            let entry = ucp_transport_entry_t {
                transport_name: endpoints.keep_name(name),
                device_name: endpoints.keep_name(if far { "network" } else { "memory" }),
            };
            // SAFETY: the entry exists, and no more is written than either side has of it.
            unsafe {
                let to = list.entries.byte_add(index * list.entry_size).cast::<u8>();
                to.copy_from((&raw const entry).cast(), list.entry_size.min(size_of_val(&entry)));
            }
        }
        Ok(ucp_transports_t { num_entries: names.len() as c_uint, ..list })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: Masked<ucp_ep_attr_t>) -> Status {
    boundary(|| {
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, entity_name(&endpoint.name()));
        answer!(attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, endpoint.user_data.get());
        if let Some(list) = given!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            // SAFETY: the caller passes such a list.
            let list = unsafe { endpoint.list_transports(list) }?;
            answer!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS, list);
        }
        answer!(attr.remote_sockaddr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, {
            let Some(remote) = endpoint.remote else { return Ok(UCS_ERR_NOT_CONNECTED) };
            socket::to_c(remote)
        });
        answer!(attr.local_sockaddr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, {
            let local = endpoint.worker().enter().local_address(endpoint.peer);
            let Some(local) = local else { return Ok(UCS_ERR_NOT_CONNECTED) };
            socket::to_c(local)
        });
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    params: Masked<ucp_ep_evaluate_perf_param_t>,
    attr: Masked<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    boundary(|| {
        let size = given!(params.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let size = required(size, "message_size")?;
        let path = endpoint.worker().enter().path(endpoint.peer, size, Host, Host)?;
        answer!(attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, path.estimate * 1e-9);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: File) {
    boundary(|| {
        let mut text = format!("#\n# UCR endpoint {}\n#\n", endpoint.name());
        for (size, label) in SAMPLE_SIZES.into_iter().zip(["short", "long"]) {
            _ = match endpoint.worker().enter().path(endpoint.peer, size, Host, Host) {
                Ok(path) => writeln!(text, "# {label}: {} over {}", path.protocol, path.transport),
                Err(error) => writeln!(text, "# {label}: {error}"),
            };
        }
        stream.print(&text);
        Ok(())
    })
}
