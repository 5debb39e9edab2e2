//! Where the kernel's mappings of this process begin and end.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::ioctl_readwrite;
use ucs::{OsContext, Result, error};

const MAPS: &str = "/proc/self/maps";

// PROCMAP_QUERY, from linux/fs.h.
ioctl_readwrite!(procmap_query, b'f', 17, [u64; 13]);

/// `pages`, widened to the whole of the mappings that they touch.
pub fn around(pages: &Range<usize>) -> Result<Range<usize>> {
    let maps = File::open(MAPS).os("open /proc/self/maps")?;
    asked(&maps, pages)
        .or_else(|| read(&maps, pages))
        .ok_or_else(|| error!(InvalidInput, "nothing is mapped at {pages:#x?}"))
}

/// The quick way, since Linux 6.11.
fn asked(maps: &File, pages: &Range<usize>) -> Option<Range<usize>> {
    let covering = |address: usize| {
        let mut query = [0; 13];
        (query[0], query[2]) = (size_of_val(&query) as u64, address as u64);
        // SAFETY: the argument has the layout of `procmap_query`, and names no buffer.
        unsafe { procmap_query(maps.as_raw_fd(), &mut query) }.ok()?;
        Some(query[3] as usize..query[4] as usize)
    };
    Some(covering(pages.start)?.start..covering(pages.end - 1)?.end)
}

fn read(maps: &File, pages: &Range<usize>) -> Option<Range<usize>> {
    // A file's name, which ends its line, need not be text.
    let mut mappings = BufReader::new(maps).split(b'\n').map_while(|line| {
        let line = line.ok()?;
        let mut words = line.split(|byte| b"- ".contains(byte));
        let mut bound = || usize::from_str_radix(str::from_utf8(words.next()?).ok()?, 16).ok();
        Some(bound()?..bound()?)
    });
    let first = mappings.find(|it| it.contains(&pages.start))?;
    let last = [first.clone()].into_iter().chain(mappings).find(|it| it.end >= pages.end)?;
    Some(first.start..last.end)
}

#[cfg(test)]
mod tests {
    use ucs::os::{Mapping, page_size};

    use super::*;

    #[test]
    fn pages_are_widened_to_their_mappings_either_way() {
        let pages = Mapping::private(8 * page_size()).unwrap();
        let at = |page: usize| pages.span().address.addr() + page * page_size();
        for page in [0, 4, 7] {
            // SAFETY: the page is ours and unused.
            assert_eq!(unsafe { libc::mprotect(at(page) as _, page_size(), libc::PROT_NONE) }, 0);
        }
        for (part, whole) in [(2..3, 1..4), (1..4, 1..4), (3..6, 1..7)] {
            let [part, whole] = [part, whole].map(|it| at(it.start)..at(it.end));
            assert_eq!(around(&part).unwrap(), whole);
            assert_eq!(read(&File::open(MAPS).unwrap(), &part), Some(whole));
        }
    }
}
