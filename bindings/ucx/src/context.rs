//! `ucp_context_h`.

use std::ffi::c_uint;
use std::fmt::Write;

use ucp::Reach;
use ucp::raw::{Record, Room};
use ucs::{Settings, error};

use crate::abi::*;
use crate::datatype::memory_type;
use crate::status::boundary;

pub struct Context {
    pub inner: ucp::Context,
    pub room: Room,
    pub layout: Option<ucp::snapshot::TagLayout>,
    name: String,
}

/// Every feature is always on, so the caller's list of them is not read.
#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    major: c_uint,
    minor: c_uint,
    params: Masked<ucp_params_t>,
    config: Option<&Settings>,
    context: Out<Box<Context>>,
) -> Status {
    boundary(|| {
        if major != UCP_API_MAJOR {
            let ours = format!("{UCP_API_MAJOR}.{UCP_API_MINOR}");
            return Err(error!(Unsupported, "the program wants UCX {major}.{minor}, not {ours}"));
        }
        let len = given!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0);
        let init = given!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten();
        let cleanup = given!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten();
        // SAFETY: the hooks take the caller's room in a request.
        let room = unsafe { Room::new(len, init, cleanup) }?;
        let name = given!(params.name, UCP_PARAM_FIELD_NAME).and_then(Text::get);
        let settings = config.cloned().map_or_else(Settings::from_environment, Ok)?;
        // Each of a rank's workers takes a descriptor for each peer, and the usual limit is 1,024.
        ucs::os::allow_descriptors(1 << 16).unwrap_or_else(|error| ucs::log!(Info, "{error}"));
        let inner = ucp::Context::with_settings(settings)?;
        if inner.transports().iter().any(|it| it.attributes().name == "cuda_copy") {
            ucr_cuda::prepare_current_context();
        }
        crate::loader::report_copies();
        crate::mpich::explain_local_traffic();
        let layout = crate::tag_layouts::of_caller(&params);
        context.write(Box::new(Context {
            inner,
            room,
            layout,
            name: name.unwrap_or("ucr".into()),
        }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Box<Context>) {
    boundary(|| {
        drop(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: Masked<ucp_context_attr_t>) -> Status {
    answer!(attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, Record::SIZE);
    answer!(attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
    answer!(attr.name, UCP_ATTR_FIELD_NAME, entity_name(&context.name));
    answer!(attr.device_counter_size, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, 0);
    answer!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, {
        let kinds = context.inner.transports().iter().flat_map(|it| it.attributes().memory);
        kinds.fold(1 << UCS_MEMORY_TYPE_HOST, |types, &kind| types | 1 << memory_type(kind))
    });
    UCS_OK
}

/// Open MPI reads the lines that start with `# resource`.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, stream: File) {
    let Context { inner, name, .. } = context;
    let mut interfaces: Vec<_> = inner.interfaces().iter().map(|it| it.name.as_str()).collect();
    interfaces.sort_unstable();
    interfaces.dedup();
    let mut text = format!("#\n# UCR {} context {name}\n#\n", env!("CARGO_PKG_VERSION"));
    let resources = inner.transports().iter().enumerate().flat_map(|(domain, transport)| {
        let attributes = transport.attributes();
        let devices =
            if attributes.reach == Reach::Network { &interfaces[..] } else { &["memory"] };
        devices.iter().map(move |device| (domain, attributes.name, device))
    });
    for (index, (domain, transport, device)) in resources.enumerate() {
        _ = writeln!(
            text,
            "# resource {index} : md {domain} dev {index} flags -- {transport}/{device}"
        );
    }
    for (transport, why) in inner.unusable_transports() {
        _ = writeln!(text, "# {transport} is not used: {why}");
    }
    stream.print(&text);
}
