//! Settings that are whole numbers, or that may be left to UCR.

use super::Value;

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

            fn limit(&mut self) {
                self.0 = self.0.clamp($least, $most);
            }
        }
    )+};
}

counts!(0 to 15, 1 to 8, 1 to 16, 32 to 16384);

/// `None` is `auto`.
impl Value for Option<u8> {
    const FORMS: &'static str = "a number from 0 to 255, or auto";

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { text.parse().ok().map(Some) }
    }
}

/// `None` is `auto`.
impl Value for Option<Count<0, 15>> {
    const FORMS: &'static str = "a number from 0 to 15, or auto";

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { Count::parse(text).map(Some) }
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
}

/// `None` is `try`.
impl Value for Option<bool> {
    const FORMS: &'static str = "y, n, try or auto";

    fn parse(text: &str) -> Option<Self> {
        let is_open = ["try", "auto"].iter().any(|word| text.eq_ignore_ascii_case(word));
        if is_open { Some(None) } else { bool::parse(text).map(Some) }
    }
}
