//! Put and get, on memory that was registered and on memory that was allocated.

use std::mem::ManuallyDrop;

use ucp::MemoryKind::Host;
use ucp::raw::{Remote, Rights};
use ucr_test::{Layout, POISON, Random, Region, assert_same};
use ucs::os::{Mapping, Place};

use crate::pair::{LONG, Pair, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    a_put_changes_its_bytes_and_no_others: Protocols, Memory;
    a_get_brings_its_bytes: Protocols, Memory;
    any_local_layout_meets_any_remote_one: Protocols, Memory;
    a_batch_has_a_hundred_thousand_segments:;
    static_memory_can_be_read: Protocols;
    empty_memory_has_a_key:;
    allocated_memory_is_mapped_where_it_can_be:;
    memory_is_allocated_at_a_fixed_address:;
}

/// Each size at an odd offset, in room that is a little longer than the longest.
fn places(pair: &Pair) -> (Vec<(usize, usize)>, usize) {
    let sizes = pair.sizes();
    (sizes.iter().map(|&size| (size % 61, size)).collect(), sizes.last().unwrap() + 64)
}

fn a_put_changes_its_bytes_and_no_others(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let (places, len) = places(pair);
    for region in far.regions(&vec![POISON; len]) {
        let (key, mut image) = (region.key(), region.read());
        for &(offset, size) in &places {
            let put = near.put(&key, Remote::At(region.address(offset)), near.message(1, size));
            pair.succeed(&near.flush());
            image[offset..][..size].copy_from_slice(&pattern(1, size));
            assert_same(&region.part(0, size + 64), &image[..size + 64], format_args!("{size} B"));
            pair.succeed(&put);
        }
        assert_same(&region.read(), &image, "the region");
    }
}

fn a_get_brings_its_bytes(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let (places, len) = places(pair);
    let image = pattern(1, len);
    for region in far.regions(&image) {
        let key = region.key();
        let get =
            |&(offset, size)| near.get(&key, Remote::At(region.address(offset)), near.room(size));
        let gets: Vec<_> = places.iter().map(get).collect();
        for (get, &(offset, size)) in gets.iter().zip(&places) {
            pair.succeed(get);
            assert_same(&get.bytes(), &image[offset..][..size], "a get");
        }
        assert_same(&region.read(), &image, "the region");
    }
}

/// Puts fresh data into the `segments` that `remote` stands for, and gets it back.
fn put_and_get(
    pair @ Pair { near, .. }: &Pair,
    region: &Region,
    layout: Layout,
    remote: Remote,
    segments: &[(usize, usize)],
) {
    let (key, mut image) = (region.key(), region.read());
    let bytes =
        pattern(Random::new(image[100].into()).word(), segments.iter().map(|it| it.1).sum());
    let mut rest = &bytes[..];
    for &(offset, len) in segments {
        image[offset..][..len].copy_from_slice(rest.split_off(..len).unwrap());
    }
    pair.succeed(&near.put(&key, remote.clone(), near.holding(layout, &bytes)));
    pair.succeed(&near.flush());
    assert_same(&region.read(), &image, format_args!("a put from {layout:?}"));
    let get = near.get(&key, remote, near.room_as(layout, bytes.len()));
    pair.succeed(&get);
    assert_same(&get.bytes(), &bytes, format_args!("a get into {layout:?}"));
}

fn list(region: &Region, segments: &[(usize, usize)]) -> Remote {
    Remote::List(segments.iter().map(|&(offset, len)| (region.address(offset), len)).collect())
}

fn any_local_layout_meets_any_remote_one(setup: &Setup) {
    let pair @ Pair { far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![POISON; 250_000]) {
        for (block, count) in [(5, 3), (700, 20), (20_000, 10)] {
            let (address, stride) = (region.address(99), block + 7);
            let blocks: Vec<_> = (0..count).map(|index| (99 + index * stride, block)).collect();
            let backwards: Vec<_> = blocks.iter().rev().flat_map(|&it| [it, (0, 0)]).collect();
            for layout in Layout::ALL {
                put_and_get(pair, &region, layout, Remote::At(address), &[(99, block * count)]);
                put_and_get(
                    pair,
                    &region,
                    layout,
                    Remote::Strided { address, block, stride },
                    &blocks,
                );
                put_and_get(pair, &region, layout, list(&region, &backwards), &backwards);
            }
        }
    }
}

fn a_batch_has_a_hundred_thousand_segments(setup: &Setup) {
    let pair = Pair::new(setup);
    let segments: Vec<_> =
        (0..100_000).map(|index| (index * 7919 % 100_000 * 20, 1 + index % 19)).collect();
    for region in pair.far.regions(&vec![POISON; 2_000_000]) {
        for layout in [Layout::Contiguous, Layout::Segments(10)] {
            put_and_get(&pair, &region, layout, list(&region, &segments), &segments);
        }
    }
}

fn static_memory_can_be_read(setup: &Setup) {
    static TEXT: [u8; LONG] = {
        let mut text = [b'.'; LONG];
        (text[1], text[LONG - 1]) = (b'<', b'>');
        text
    };
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let region = Region::register_static(far.context(), &TEXT[1..]);
    for size in [1, 3000, LONG - 1] {
        let get = near.get(&region.key(), Remote::At(region.address(0)), near.room(size));
        pair.succeed(&get);
        assert_same(&get.bytes(), &TEXT[1..][..size], "static memory");
    }
}

fn empty_memory_has_a_key(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&[]).into_iter().chain([Region::register_static(far.context(), &[])])
    {
        let (key, start) = (region.key(), Remote::At(region.address(0)));
        assert!(key.is_empty() && key.to_bytes().len() <= 1024);
        pair.succeed(&near.map(&key));
        pair.succeed(&near.get(&key, start.clone(), near.room(0)));
        assert!(pair.end(&near.get(&key, start, near.room(1))).is_some());
        pair.succeed(&near.flush());
    }
}

fn allocated_memory_is_mapped_where_it_can_be(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [registered, allocated] = far.regions(&[1; 5000]);
    let read_only = Region::allocate(far.context(), Host, 5000, None, Rights::READ).unwrap();
    assert_eq!(read_only.read(), [0; 5000]);
    let is_local = !matches!(setup.transport, Transport::Tcp | Transport::Rdma | Transport::Wire);
    let keys = [registered.key(), allocated.key(), allocated.key(), read_only.key()];
    keys.each_ref().map(|key| near.map(key)).iter().for_each(|map| pair.succeed(map));
    let mapped = keys.each_ref().map(|key| key.mapping().map(|span| span.len));
    assert_eq!(mapped, [false, is_local, is_local, false].map(|it| it.then_some(5000)));
    if is_local {
        assert!(
            near.put(&keys[1], Remote::At(allocated.address(0)), near.message(1, 5000)).is_over()
        );
        assert_same(&allocated.read(), &pattern(1, 5000), "a store into mapped memory");
    }
}

fn memory_is_allocated_at_a_fixed_address(setup: &Setup) {
    let pair @ Pair { far, .. } = &Pair::new(setup);
    // OpenSHMEM reserves the pages first. They are the region's to unmap.
    let reserved = ManuallyDrop::new(Mapping::private(10_000).unwrap());
    let address = reserved.span().address.addr();
    // SAFETY: the reserved pages are not used again.
    let [place, askew] = [address, address + 8].map(|address| unsafe { Place::new(address) });
    assert!(askew.unwrap_err().to_string().contains("page-aligned"));
    let region = Region::allocate(far.context(), Host, 10_000, place.ok(), Rights::all()).unwrap();
    assert_eq!(region.key().address(), address as u64);
    put_and_get(pair, &region, Layout::Contiguous, Remote::At(address as u64), &[(0, 10_000)]);
}
