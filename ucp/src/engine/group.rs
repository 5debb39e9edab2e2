//! Requests that are made of others, and end when all of those have.

use ucs::Error;
use ucs::slab::Key;

use super::Engine;
use super::request::{State, Then};

impl Engine {
    /// Makes the request `part` count towards `group`.
    pub fn join(&mut self, group: Key, part: Key) {
        let elder = self.requests[group].rare().last_part.replace(part);
        let rare = self.requests[part].rare();
        (rare.then, rare.elder) = (Then::Group(group), elder);
        if let State::Group(count) = &mut self.requests[group].state {
            *count += 1;
        }
    }

    /// Counts one part of `group` as over. A group starts at one, for the call that fills it.
    pub fn leave(&mut self, group: Key, error: Option<Error>) {
        let request = &mut self.requests[group];
        error.into_iter().for_each(|error| request.fail(error));
        match &mut request.state {
            State::Group(1) => self.finish(group),
            State::Group(count) => *count -= 1,
            _ => {}
        }
    }

    /// The request that the application knows: `id`, or the group that it is part of.
    pub fn outermost(&self, id: Key) -> Key {
        match self.requests[id].rare.as_ref().map(|rare| &rare.then) {
            Some(&Then::Group(group)) => self.outermost(group),
            _ => id,
        }
    }

    /// Cancels every part of `group`, unless one has begun.
    pub fn cancel_group(&mut self, group: Key) {
        let mut queued = Vec::new();
        if self.list_queued(group, &mut queued).is_some() {
            queued.into_iter().for_each(|part| self.cancel(part));
        }
    }

    /// Lists what `id` is made of. `None` if some of that is no longer queued.
    fn list_queued(&self, id: Key, queued: &mut Vec<Key>) -> Option<()> {
        let request = self.requests.get(id)?;
        let mut next = request.rare.as_ref()?.last_part;
        match request.state {
            State::Queued => queued.push(id),
            State::Group(_) => {}
            _ => return None,
        }
        while let Some(part) = next {
            self.list_queued(part, queued)?;
            next = self.requests[part].rare.as_ref()?.elder;
        }
        Some(())
    }
}
