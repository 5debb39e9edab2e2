//! The network addresses on which a context's workers listen.

use ucs::log;
use ucs::os::host::Interface;
use ucs::settings::Names;

/// Loopback, which same-host peers use, and those of `interfaces` that `UCX_NET_DEVICES` selects,
/// the preferred first.
pub fn select(
    mut interfaces: Vec<Interface>,
    devices: &Names,
    is_adapter: impl Fn(&str) -> bool,
) -> Vec<Interface> {
    let is_interface =
        |name: &&String| interfaces.iter().any(|it| it.name.eq_ignore_ascii_case(name));
    let (listed, others): (Vec<_>, Vec<_>) = devices.listed.iter().partition(is_interface);
    let has_adapters = others.iter().any(|name| is_adapter(name));
    // Beside adapters that are here, a port that is not is their transport's to warn of.
    let is_port = |name: &str| is_adapter(name) || (has_adapters && name.contains(':'));
    if let Some(name) = others.iter().find(|name| !is_port(name)).filter(|_| !devices.excluded) {
        log!(
            Warn,
            "UCX_NET_DEVICES={devices}: no network interface or adapter called {name} is up"
        );
    }
    // Connections between adapters are set up over any interface.
    let excluded = devices.excluded || (has_adapters && listed.is_empty());
    let names = Names { listed: listed.into_iter().cloned().collect(), excluded };
    interfaces
        .retain(|interface| interface.address.is_loopback() || names.allows(&[&interface.name]));
    let place =
        |name: &str| names.listed.iter().position(|listed| listed.eq_ignore_ascii_case(name));
    interfaces.sort_by_key(|interface| {
        (!interface.address.is_loopback(), interface.address.is_ipv6(), place(&interface.name))
    });
    interfaces.dedup_by(|a, b| a.address.is_loopback() && b.address.is_loopback());
    interfaces
}

#[cfg(test)]
mod tests {
    use ucs::settings::Value;

    use super::*;

    #[test]
    fn a_device_that_this_host_lacks_changes_nothing_for_the_others() {
        let all = [("lo", [127, 0, 0, 1]), ("eth0", [192, 0, 2, 1]), ("ib0", [192, 0, 2, 9])]
            .map(|(name, address)| Interface { name: name.into(), address: address.into() });
        for (devices, expected) in [
            ("mlx5_0:1", "lo eth0 ib0"),
            ("mlx5_0:1,mlx5_9:1", "lo eth0 ib0"),
            ("mlx5_0,mlx5_9", "lo eth0 ib0"),
            ("mlx5_0:1,bond0", "lo eth0 ib0"),
            ("mlx5_0:1,bond0,ib0", "lo ib0"),
            ("mlx5_9:1,ib0,eth0", "lo ib0 eth0"),
            ("^mlx5_9:1,eth0", "lo ib0"),
            ("mlx5_9:1", "lo"),
        ] {
            let names = Names::parse(devices).unwrap();
            let chosen = select(all.to_vec(), &names, |name| name.starts_with("mlx5_0"));
            let chosen: Vec<_> = chosen.into_iter().map(|it| it.name).collect();
            assert_eq!(chosen.join(" "), expected, "{devices}");
        }
    }
}
