//! Requests that are made of others, and end when all of those have.

use ucs::Error;
use ucs::slab::Key;

use super::Engine;
use super::request::{Rare, State, Then};

impl Engine {
    /// Makes the new request `id` a group, whose one part is the call that fills it.
    pub fn open_group(&mut self, id: Key) {
        self.requests[id].state = State::Group { open: 1, newest: None };
    }

    /// Makes the request `part` count towards `group`.
    pub fn join(&mut self, group: Key, part: Key) {
        let State::Group { open, newest } = &mut self.requests[group].state else { return };
        *open += 1;
        let elder = newest.replace(part);
        let rare = self.requests[part].rare();
        (rare.then, rare.elder) = (Then::Group(group), elder);
    }

    /// Ends a new request that has nothing to do, which must not count as a beginning of its group.
    pub fn skip(&mut self, id: Key) {
        if let Some(&Rare { then: Then::Group(group), elder, .. }) =
            self.requests[id].rare.as_deref()
            && let State::Group { newest, .. } = &mut self.requests[group].state
        {
            *newest = elder;
        }
        self.finish(id);
    }

    /// Counts one part of `group` as over.
    pub fn leave(&mut self, group: Key, error: Option<Error>) {
        let request = &mut self.requests[group];
        error.into_iter().for_each(|error| request.fail(error));
        match &mut request.state {
            State::Group { open: 1, .. } => self.finish(group),
            State::Group { open, .. } => *open -= 1,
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
        let mut next = match self.requests.get(id)?.state {
            State::Queued => {
                queued.push(id);
                None
            }
            State::Group { newest, .. } => newest,
            _ => return None,
        };
        while let Some(part) = next {
            self.list_queued(part, queued)?;
            next = self.requests[part].rare.as_ref()?.elder;
        }
        Some(())
    }
}
