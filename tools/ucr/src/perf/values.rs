//! Reading the values of the command's arguments.

use clap::ValueEnum;
use ucs::MemoryKind;
use ucs::settings::{Size, Value};

use super::plan::{self, MAX_SIZE, Test};

#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

#[derive(Clone)]
pub struct Tests(pub Vec<Test>);

pub fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|name| !name.is_empty())
}

pub fn tests(text: &str) -> Result<Tests, String> {
    let tests: Result<_, _> = names(text).map(|name| Test::from_str(name, true)).collect();
    tests.map(Tests).map_err(|_| {
        let known: Vec<_> = Test::value_variants().iter().map(Test::to_string).collect();
        format!("possible values: {}", known.join(", "))
    })
}

pub fn sizes(text: &str) -> Result<Sizes, String> {
    let size = |text: &str| match Size::parse(text.trim()) {
        Some(Size(size @ ..=MAX_SIZE)) => Ok(size),
        _ => Err(format!("expected sizes such as 8, 64k or 1.5MB, up to {}", Size(MAX_SIZE))),
    };
    let mut sizes = Vec::new();
    for part in text.trim_end_matches([',', ' ']).split(',') {
        let (first, last) = part.split_once("..").unwrap_or((part, part));
        let (first, last) = (size(first)?, size(last)?);
        if first > last {
            return Err(format!("the range {part} runs backwards"));
        }
        let doubling = std::iter::successors(Some(first), |size| Some((size * 2).max(1)));
        sizes.extend(doubling.take_while(|size| *size < last).chain([last]));
    }
    Ok(Sizes(sizes))
}

pub fn memory(text: &str) -> Result<[MemoryKind; 2], &'static str> {
    let (here, peer) = text.split_once(',').unwrap_or((text, text));
    let kinds = plan::memory_kind(here).zip(plan::memory_kind(peer));
    kinds.map(Into::into).ok_or("expected host, cuda or cuda-managed, or two of them with a comma")
}
