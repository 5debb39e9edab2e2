//! The forms that settings take, read as people type them.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::log::Level;

/// A type that a setting can have.
pub trait Value: Sized {
    /// The accepted forms, for error messages and the manual.
    const FORMS: &'static str;

    /// Reads `text`, which has no space around it.
    fn parse(text: &str) -> Option<Self>;

    /// Becomes the nearest value that `parse` can give.
    fn limit(&mut self) {}
}

/// Longer than any job, yet safe to add to an instant.
const FOREVER: Duration = Duration::from_secs(1_000_000_000);

/// Splits `1.5 KB` into its number and its lower-case unit.
fn quantity(text: &str) -> Option<(f64, String)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim().to_lowercase()))
}

fn is_any(text: &str, words: &[&str]) -> bool {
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
            let size = size.trim();
            let size = if is_any(size, &["auto"]) { None } else { Some(Size::parse(size)?) };
            let slot = match key.trim().to_lowercase().as_str() {
                "intra" => &mut intra,
                "inter" => &mut inter,
                "" => &mut rest,
                _ => return None,
            };
            // A second value for one key is a mistake, such as a comma in a number.
            slot.replace(size).is_none().then_some(())?;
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
            "us" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        Some(Self::from_secs_f64((number * unit).min(FOREVER.as_secs_f64())))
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

/// A choice among named things: all, those listed, or all but those listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    /// The names as typed.
    pub listed: Vec<String>,
    /// Whether they are the ones left out.
    pub excluded: bool,
}

impl Names {
    /// Whether the thing known by any of `aliases` is chosen.
    pub fn allows(&self, aliases: &[&str]) -> bool {
        self.listed.iter().any(|name| is_any(name, aliases)) != self.excluded
    }
}

/// The names that `name` stands for: itself, or with a range such as `[0-3]` in it, up to 256.
fn expand(name: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = name.split_once('[') else { return Some(vec![name.to_owned()]) };
    let (range, after) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
    let fits = (1..=256).contains(&range.len());
    fits.then(|| range.map(|number| format!("{before}{number}{after}")).collect())
}

impl Value for Names {
    const FORMS: &'static str =
        "`all`, names separated by commas, or `^` and the names to leave out";

    fn parse(text: &str) -> Option<Self> {
        let list = text.strip_prefix('^');
        let names = list.unwrap_or(text).split([',', ' ']).filter(|name| !name.is_empty());
        // UCX writes a backslash before a name that is not to be read as an alias.
        let listed: Option<Vec<_>> =
            names.map(|name| expand(name.trim_start_matches('\\'))).collect();
        let listed = listed?.concat();
        if listed.is_empty() || listed.iter().any(|name| name.contains('^')) {
            return None;
        }
        Some(match listed.iter().any(|name| is_any(name, &["all"])) {
            true => Self { listed: Vec::new(), excluded: list.is_none() },
            false => Self { listed, excluded: list.is_some() },
        })
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.listed.is_empty(), self.excluded) {
            (true, true) => f.write_str("all"),
            (true, false) => f.write_str("^all"),
            (false, excluded) => {
                write!(f, "{}{}", if excluded { "^" } else { "" }, self.listed.join(","))
            }
        }
    }
}
