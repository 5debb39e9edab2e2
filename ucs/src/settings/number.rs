//! Settings that are whole numbers, or that may be left to UCR.

use std::ffi::CString;

use super::Value;
use super::value::is_any;

/// The whole number at the start of `text`, decimal or after `0x` hexadecimal, and what follows it.
pub(super) fn leading_integer(text: &str) -> Option<(i64, &str)> {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let hexadecimal = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X"));
    let hexadecimal = hexadecimal.filter(|it| it.starts_with(|c: char| c.is_ascii_hexdigit()));
    let (digits, radix) = hexadecimal.map_or((unsigned, 10), |digits| (digits, 16));
    let end = digits.find(|c: char| !c.is_digit(radix)).unwrap_or(digits.len());
    let size = (end > 0).then(|| i64::from_str_radix(&digits[..end], radix).unwrap_or(i64::MAX))?;
    Some((if text.starts_with('-') { -size } else { size }, &digits[end..]))
}

/// The real number at the start of `text`, and what follows it.
pub(super) fn leading_real(text: &str) -> Option<(f64, &str)> {
    let (terminated, mut end) = (CString::new(text).ok()?, std::ptr::null_mut());
    // SAFETY: the string ends in a zero, and `end` is ours.
    let number = unsafe { libc::strtod(terminated.as_ptr(), &mut end) };
    let len = end.addr() - terminated.as_ptr().addr();
    Some((number, text.get(len..).filter(|_| len > 0)?))
}

/// A number as UCX reads it, brought down to `most`. Like `inf`, a negative one is the largest.
fn unsigned(text: &str, most: usize) -> Option<usize> {
    let number = if is_any(text, &["inf"]) { -1 } else { leading_integer(text)?.0 };
    Some(usize::try_from(number).map_or(most, |number| number.min(most)))
}

/// The same where there is a choice of `auto`, which a negative number is taken to ask for.
fn unsigned_or_auto(text: &str, most: usize) -> Option<Option<usize>> {
    unsigned(text, most).map(|number| Some(number).filter(|_| !text.starts_with('-')))
}

/// A number from `LEAST` to `MOST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count<const LEAST: usize, const MOST: usize>(pub usize);

macro_rules! counts {
    ($($least:literal to $most:literal),+) => {$(
        impl Value for Count<$least, $most> {
            const FORMS: &'static str = concat!("a number from ", $least, " to ", $most);

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok().filter(|count| ($least..=$most).contains(count)).map(Self)
            }

            fn parse_as_ucx(text: &str) -> Option<Self> {
                unsigned(text, $most).map(|count| Self(count.clamp($least, $most)))
            }

            fn limit(&mut self) {
                self.0 = self.0.clamp($least, $most);
            }
        }
    )+};
}

counts!(0 to 15, 1 to 8, 1 to 16, 32 to 16384, 0 to 262144);

/// `None` is `auto`.
impl Value for Option<u8> {
    const FORMS: &'static str = "a number from 0 to 255, or auto";

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { text.parse().ok().map(Some) }
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        Some(unsigned_or_auto(text, u8::MAX.into())?.map(|number| number as u8))
    }
}

/// `None` is `auto`.
impl Value for Option<Count<0, 15>> {
    const FORMS: &'static str = "a number from 0 to 15, or auto";

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { Count::parse(text).map(Some) }
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        Some(unsigned_or_auto(text, 15)?.map(Count))
    }

    fn limit(&mut self) {
        self.iter_mut().for_each(Value::limit);
    }
}

/// The key of an InfiniBand partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition(pub u16);

/// `None` is `auto`.
impl Value for Option<Partition> {
    const FORMS: &'static str = "a hexadecimal number such as 0x7fff, or auto";

    fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let key = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).ok();
        if text == "auto" { Some(None) } else { key.map(Partition).map(Some) }
    }

    fn parse_as_ucx(text: &str) -> Option<Self> {
        let digits = text.get(..2).filter(|start| is_any(start, &["0x"])).map(|_| &text[2..])?;
        let has_digits = digits.starts_with(|c: char| c.is_ascii_hexdigit());
        leading_integer(text).filter(|_| has_digits).map(|(key, _)| Some(Partition(key as u16)))
    }
}

/// The TCP ports from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    /// The lowest.
    pub first: u16,
    /// The highest.
    pub last: u16,
}

/// `None` is `0`, with which the kernel chooses.
impl Value for Option<Ports> {
    const FORMS: &'static str = "a range such as 50000-50999, one port, or 0 for any";

    fn parse(text: &str) -> Option<Self> {
        let port = |text| Some(leading_integer(text)?.0.clamp(0, u16::MAX.into()) as u16);
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (port(first)?, port(last)?);
        let (first, last) = (first.min(last).max(1), first.max(last));
        Some((last != 0).then_some(Ports { first, last }))
    }
}

/// `None` is `try`.
impl Value for Option<bool> {
    const FORMS: &'static str = "y, n, try or auto";

    fn parse(text: &str) -> Option<Self> {
        let is_open = is_any(text, &["try", "maybe", "auto"]);
        if is_open { Some(None) } else { bool::parse(text).map(Some) }
    }
}
