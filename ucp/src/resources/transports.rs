//! Which transports a context has.

use std::sync::Arc;

use ucs::settings::Names;
use ucs::{Error, Result, Settings, error, log};
use uct::{Attributes, Capabilities, Reach, Transport};

use super::registry;
use crate::select::Protocol;
use crate::wire::MAX_TRANSPORTS;

/// The transports that a context cannot or may not use, each with the reason.
pub type Unusable = Vec<(&'static str, Error)>;

/// Stands for a transport's name in the handshake, and gives both ends one order.
pub fn code(attributes: &Attributes) -> u32 {
    attributes
        .name
        .bytes()
        .fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
        | 1
}

fn is_selected(attributes: &Attributes, names: &Names) -> bool {
    // A list need not name these two: without them it would only break sends that have no other way.
    let implied = match attributes.capabilities {
        Capabilities::DEVICE => !names.excluded,
        _ => attributes.reach == Reach::Worker,
    };
    implied || names.selects_transport(attributes.name, attributes.aliases)
}

/// Fails if no channel is selected. With only a worker's own, a job of one rank runs as it does on UCX.
fn check_channels(usable: &[Arc<dyn Transport>], unusable: &Unusable, names: &Names) -> Result<()> {
    let attributes = usable.iter().map(|transport| transport.attributes());
    let mut channels = attributes.filter(|it| it.capabilities.contains(Capabilities::CHANNEL));
    if channels.clone().any(|channel| channel.reach > Reach::Worker) {
        return Ok(());
    }
    let causes = unusable.iter().map(|(name, reason)| format!("\n{name}: {reason}"));
    let no_path = error!(
        InvalidInput,
        "UCX_TLS={names} leaves no path to any peer; allow shm or tcp, or unset it{}",
        causes.filter(|cause| !cause.contains("UCX_TLS")).collect::<String>()
    );
    if !channels.any(|channel| names.allows(&[channel.name])) {
        return Err(no_path);
    }
    if names.excluded || names.listed.len() > 1 {
        log!(Warn, "{no_path}");
    }
    Ok(())
}

/// Opens the built-in transports, adds the application's `own`, and keeps those that `UCX_TLS` selects.
pub fn open(
    settings: &Settings,
    own: Vec<Arc<dyn Transport>>,
) -> Result<(Vec<Arc<dyn Transport>>, Unusable)> {
    let names = &settings.transports;
    let built_in = registry::TRANSPORTS.iter().map(|(name, open)| (*name, open(settings)));
    let (mut usable, mut unusable, mut known) = (Vec::new(), Vec::new(), Vec::new());
    for (name, transport) in built_in
        .chain(own.into_iter().map(|transport| (transport.attributes().name, Ok(transport))))
    {
        known.push(name);
        known.extend(transport.iter().flat_map(|transport| transport.attributes().aliases));
        match transport {
            Ok(transport) if is_selected(transport.attributes(), names) => usable.push(transport),
            Ok(_) => unusable.push((name, error!(Unsupported, "UCX_TLS={names} leaves it out"))),
            Err(reason) => unusable.push((name, reason)),
        }
    }
    known.sort_unstable();
    known.dedup();
    let is_among =
        |name: &str, names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    if let Some(name) = names.unknown_transport(&known) {
        return Err(error!(
            InvalidInput,
            "UCX_TLS={names}: {name:?} is not a transport; expected some of {}",
            known.join(", ")
        ));
    }
    check_channels(&usable, &unusable, names)?;
    if let Some(name) = settings
        .protocols
        .listed
        .iter()
        .find(|name| !is_among(name, &Protocol::ALL.map(Protocol::name)))
    {
        return Err(error!(
            InvalidInput,
            "UCR_PROTOCOLS: {name:?} is not one of {}",
            Protocol::ALL.map(Protocol::name).join(", ")
        ));
    }
    if usable.len() > MAX_TRANSPORTS {
        return Err(error!(
            InvalidInput,
            "a context has at most {MAX_TRANSPORTS} transports, not {}",
            usable.len()
        ));
    }
    usable.sort_by_key(|transport| code(transport.attributes()));
    unusable.iter().for_each(|(name, reason)| log!(Debug, "{name} is not used: {reason}"));
    Ok((usable, unusable))
}
