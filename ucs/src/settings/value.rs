//! The forms that settings take, read as people type them.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::number::{leading_integer, leading_real};
use crate::log::Level;

/// A type that a setting can have.
pub trait Value: Sized {
    /// The accepted forms, for error messages and the manual.
    const FORMS: &'static str;

    /// Reads `text`, which has no space around it.
    fn parse(text: &str) -> Option<Self>;

    /// The nearest value to a `text` that `parse` refuses, if UCX would take it. UCX reads numbers
    /// with `scanf`, which allows a sign and stops where it no longer understands.
    fn parse_as_ucx(_text: &str) -> Option<Self> {
        None
    }

    /// Becomes the nearest value that `parse` can give.
    fn limit(&mut self) {}
}

/// Longer than any job, yet safe to add to an instant.
pub const FOREVER: Duration = Duration::from_secs(1_000_000_000);

/// Splits `1.5 KB` into its number and its lower-case unit.
fn quantity(text: &str) -> Option<(f64, String)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim().to_lowercase()))
}

pub(super) fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// A number of bytes. Units are powers of 1024, and `inf` is the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

impl Value for Size {
    const FORMS: &'static str = "a size such as 8192, 64k or 1.5MB, or inf";

    fn parse(text: &str) -> Option<Self> {
        if is_any(text, &["inf"]) {
            return Some(Self(usize::MAX));
        }
        let (number, unit) = quantity(text)?;
        let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
        let power = UNITS.iter().position(|name| name.eq_ignore_ascii_case(unit))?;
        Some(Self((number * 1024f64.powi(power as i32)) as usize))
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        let (number, unit) = leading_integer(text)?;
        let unit: String = unit.to_lowercase().chars().take(2).collect();
        let size = Self::parse(&format!("{}{}", number.unsigned_abs(), unit.replace("bb", "b")))?;
        Some(if number < 0 { Self(usize::MAX) } else { size })
    }
}

impl fmt::Display for Size {
    /// Writes the size exactly, in the largest unit that divides it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
        match self.0 {
            usize::MAX => f.pad("inf"),
            bytes if power == 0 || bytes == 0 => f.pad(&format!("{bytes} B")),
            bytes => f.pad(&format!("{} {}iB", bytes >> (10 * power), UNITS[power])),
        }
    }
}

/// `None` is `auto`.
impl Value for Option<Size> {
    const FORMS: &'static str = "a size such as 8192, 64k or 1.5MB, inf or auto";

    fn parse(text: &str) -> Option<Self> {
        if is_any(text, &["auto"]) { Some(None) } else { Size::parse(text).map(Some) }
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        Size::parse_as_ucx(text).map(Some)
    }
}

/// A size for shared memory, and one for networks. `None` is `auto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thresholds {
    /// For the transports that stay within a host.
    pub intra: Option<Size>,
    /// For those that reach other hosts.
    pub inter: Option<Size>,
}

impl Value for Thresholds {
    const FORMS: &'static str = "a size such as 8192, 64k or 1.5MB, inf or auto; or one for shared memory \
                                 and one for networks, as in intra:8k,inter:64k";

    fn parse(text: &str) -> Option<Self> {
        let (mut intra, mut inter, mut rest) = (None, None, None);
        for part in text.trim_end_matches(',').split(',') {
            let (key, size) = part.split_once(':').unwrap_or(("", part));
            let size = size.split(':').next()?.trim();
            let read = || Size::parse(size).or_else(|| Size::parse_as_ucx(size));
            let size = if is_any(size, &["auto"]) { None } else { Some(read()?) };
            let slot = match key.trim().to_lowercase().as_str() {
                "intra" => &mut intra,
                "inter" => &mut inter,
                "" => &mut rest,
                _ => return None,
            };
            *slot = Some(size);
        }
        Some(Self { intra: intra.or(rest).flatten(), inter: inter.or(rest).flatten() })
    }
}

impl Value for bool {
    const FORMS: &'static str = "y, yes, on, true or 1; n, no, off, false or 0";

    fn parse(text: &str) -> Option<Self> {
        let yes = is_any(text, &["y", "yes", "on", "true", "1"]);
        (yes || is_any(text, &["n", "no", "off", "false", "0"])).then_some(yes)
    }
}

impl Value for Duration {
    const FORMS: &'static str =
        "a time such as 500ms, 30s or 2m (seconds if it has no unit), or inf";

    fn parse(text: &str) -> Option<Self> {
        if is_any(text, &["inf"]) {
            return Some(FOREVER);
        }
        let (number, unit) = quantity(text)?;
        let unit = match unit.as_str() {
            "ns" => 1e-9,
            "us" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        Some(Self::from_secs_f64((number * unit).min(FOREVER.as_secs_f64())))
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        let (number, unit) = leading_real(text)?;
        let unit: String = unit.chars().take(2).collect();
        Self::parse(&format!("{}{unit}", number.max(0.0).min(u64::MAX as f64)))
    }

    fn limit(&mut self) {
        *self = FOREVER.min(*self);
    }
}

impl Value for Level {
    const FORMS: &'static str = "fatal, error, warn, diag, info, debug or trace";

    fn parse(text: &str) -> Option<Self> {
        Some(match text.to_lowercase().as_str() {
            "fatal" | "off" | "none" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warn,
            "diag" | "info" => Self::Info,
            "debug" | "trace" | "req" | "data" | "async" | "func" | "poll" => Self::Debug,
            _ => return None,
        })
    }
}

impl Value for Option<PathBuf> {
    const FORMS: &'static str = "a directory";

    fn parse(text: &str) -> Option<Self> {
        Some((!text.is_empty()).then(|| text.into()))
    }
}
