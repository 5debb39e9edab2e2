//! This machine under UCX's names, by which a section of a settings file says where it applies.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

const UNKNOWN: &str = "unknown";

/// Each property is read when it is first asked for.
#[derive(Default)]
pub struct Hardware {
    processor: OnceCell<(&'static str, &'static str)>,
    product: OnceCell<String>,
}

impl Hardware {
    /// The property called `name`, if there is one of that name.
    pub fn property(&self, name: &str) -> Option<&str> {
        let processor = || *self.processor.get_or_init(|| identify(&first_processor()));
        let product = || {
            let name = fs::read_to_string("/sys/devices/virtual/dmi/id/product_name");
            name.map_or(UNKNOWN.into(), |name| name.trim().to_owned())
        };
        match name {
            "CPU vendor" => Some(processor().0),
            "CPU model" => Some(processor().1),
            "Product name" => Some(self.product.get_or_init(product)),
            _ => None,
        }
    }
}

/// The kernel's lines on one processor. Those of several hundred would be slow to read.
fn first_processor() -> Vec<String> {
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|it| BufReader::new(it).lines());
    lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

/// The vendor and the model.
fn identify(lines: &[String]) -> (&'static str, &'static str) {
    let field = |name: &str| {
        let fields = lines.iter().filter_map(|line| line.split_once(':'));
        fields.into_iter().find(|it| it.0.trim() == name).map_or("", |it| it.1.trim())
    };
    let number = |name| field(name).parse::<u32>().unwrap_or_default();
    let version = (number("cpu family"), number("model"));
    match (field("vendor_id"), field("CPU implementer"), field("CPU part")) {
        ("GenuineIntel", ..) => ("Intel", intel_model(version)),
        ("AuthenticAMD", ..) => ("AMD", amd_model(version)),
        ("CentaurHauls" | "Shanghai", ..) => ("Zhaoxin", zhaoxin_model(version)),
        (_, "", _) => (UNKNOWN, UNKNOWN),
        (_, "0x41" | "0x4e", "0xd4f") => ("Nvidia", "Grace"),
        (_, "0x41" | "0x4e", "0x010") => ("Nvidia", "Vera"),
        // UCX takes every core of Arm's own design for Nvidia's.
        (_, "0x41" | "0x4e", _) => ("Nvidia", "ARM 64-bit"),
        (_, "0x46", "0x001") => ("Fujitsu ARM", "FUJITSU-A64FX"),
        (_, "0x46", "0x003") => ("Fujitsu ARM", "FUJITSU-MONAKA"),
        (_, "0x46", _) => ("Fujitsu ARM", "ARM 64-bit"),
        _ => ("Generic ARM", "ARM 64-bit"),
    }
}

fn intel_model(version: (u32, u32)) -> &'static str {
    match version {
        (6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        (6, 0x25 | 0x2c | 0x2f) => "Westmere",
        (6, 0x2a | 0x2d) => "SandyBridge",
        (6, 0x3a | 0x3e) => "IvyBridge",
        (6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        (6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        (6, 0x4e | 0x55 | 0x5e) => "Skylake",
        (6, 0x6a | 0x6c | 0x7e) => "Icelake",
        (6, 0xcf) => "Emerald Rapids",
        _ => UNKNOWN,
    }
}

fn amd_model(version: (u32, u32)) -> &'static str {
    match version {
        (0x17, 0x29) => "Naples",
        (0x17, 0x31) => "Rome",
        (0x19, 0x00 | 0x01) => "Milan",
        (0x19, 0x11 | 0x90) => "Genoa",
        (0x1a, _) => "Turin",
        _ => UNKNOWN,
    }
}

fn zhaoxin_model(version: (u32, u32)) -> &'static str {
    match version {
        (6, 0x0f) => "Zhangjiang",
        (7, 0x1b) => "Wudaokou",
        (7, 0x3b) => "Lujiazui",
        _ => UNKNOWN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processors_get_ucx_s_names() {
        for (text, expected) in [
            ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85", ("Intel", "Skylake")),
            ("vendor_id : AuthenticAMD\ncpu family : 25\nmodel : 1", ("AMD", "Milan")),
            ("CPU implementer\t: 0x41\nCPU part\t: 0xd4f", ("Nvidia", "Grace")),
            ("", (UNKNOWN, UNKNOWN)),
        ] {
            assert_eq!(identify(&Vec::from_iter(text.lines().map(String::from))), expected);
        }
    }
}
