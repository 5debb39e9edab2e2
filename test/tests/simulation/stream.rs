//! Byte streams: what is read is what was written, or the start of it if the wire was cut.

use std::collections::BTreeMap;

use ucr_test::assert_same;

use crate::Traffic;
use crate::world::{Id, LONGEST, Route, World, pattern};

#[derive(Default)]
struct Stream {
    written: Vec<u8>,
    /// Each with the fewest bytes that it accepts.
    reads: Vec<(Id, usize)>,
}

impl Stream {
    fn read(&mut self, world: &mut World, route: Route, len: usize, least: usize) {
        let operation = world.endpoint(route.back()).read_stream(world.room(len), least, 1);
        let id = world.record(route.back(), format!("read at least {least}"), operation);
        self.reads.push((id, least.max(1).min(len)));
    }

    fn successes<'a>(&'a self, world: &'a World) -> impl Iterator<Item = &'a (Id, usize)> {
        self.reads.iter().filter(|(id, _)| world[*id].has_succeeded())
    }
}

#[derive(Default)]
pub struct Streams(BTreeMap<Route, Stream>);

impl Traffic for Streams {
    fn act(&mut self, world: &mut World) {
        let (route, len) = (world.route(), world.size());
        let stream = self.0.entry(route).or_default();
        match world.random.up_to(8) {
            0 => stream.reads.last().into_iter().for_each(|&(id, _)| world.cancel(id)),
            1..=4 => {
                let least = world.choose(&[0, len / 2, len]);
                stream.read(world, route, len, least);
            }
            _ => {
                let bytes = pattern(stream.written.len(), len);
                let operation = world.endpoint(route).write_stream(world.holding(&bytes));
                world.record(route, "write".into(), operation);
                stream.written.extend(bytes);
            }
        }
    }

    fn wind_down(&mut self, world: &mut World) -> bool {
        let mut is_done = true;
        for (&route, stream) in &mut self.0 {
            let lengths = stream.successes(world).map(|&(id, _)| world[id].operation.outcome().len);
            let left = stream.written.len() - lengths.sum::<usize>();
            let has_failed = |&(id, _): &(Id, usize)| {
                world[id].ended.is_some()
                    && !world[id].has_succeeded()
                    && !world[id].was_cancelled()
            };
            let wants_more = left > 0 && !stream.reads.iter().any(has_failed);
            match stream.reads.iter().find(|&&(id, _)| world[id].ended.is_none()) {
                // It asks for more than will ever come.
                Some(&(id, least)) if least > left => world.cancel(id),
                None if wants_more => stream.read(world, route, LONGEST, 1),
                _ => {}
            }
            is_done &= !wants_more;
        }
        is_done
    }

    fn check(&self, world: &World) {
        for (&route, stream) in &self.0 {
            let mut read = Vec::new();
            for &(id, least) in stream.successes(world) {
                let bytes = world[id].operation.received();
                let may_be_short = world[id].cancel_asked || world.is_cut(route);
                assert!(bytes.len() >= least || may_be_short, "{id:?} ended early");
                read.extend(bytes);
            }
            let len = if world.is_cut(route) { read.len() } else { stream.written.len() };
            assert_same(&read, &stream.written[..len], format_args!("the stream on {route:?}"));
        }
    }
}
