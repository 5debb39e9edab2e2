//! Transfers that are made of others, and end when all of those have.

use ucs::Error;
use ucs::slab::Key;

use super::transfer::Rare;
use super::{Requests, State, Then};
use crate::data::Buffer;

impl Requests {
    /// Makes the new transfer `id` a group, whose one part is the call that fills it.
    pub fn open_group(&mut self, id: Key) {
        self[id].state = State::Group { open: 1, newest: None };
    }

    /// A new transfer on `connection` that counts towards `group`.
    pub fn open_part(&mut self, group: Key, connection: Key, buffer: Buffer) -> Key {
        let part = self.open_on(connection, buffer);
        if let State::Group { open, newest } = &mut self[group].state {
            *open += 1;
            let previous = newest.replace(part);
            let rare = self[part].rare();
            (rare.then, rare.previous) = (Then::Group(group), previous);
        }
        part
    }

    /// Ends a new transfer that has nothing to do, which must not count as a beginning of its group.
    pub fn skip(&mut self, id: Key) {
        if let Some(&Rare { then: Then::Group(group), previous, .. }) = self[id].rare.as_deref()
            && let State::Group { newest, .. } = &mut self[group].state
        {
            *newest = previous;
        }
        self.end(id, Ok(()));
    }

    /// Counts one part of `group` as over.
    pub fn leave(&mut self, group: Key, error: Option<Error>) {
        let transfer = &mut self[group];
        error.into_iter().for_each(|error| transfer.set_failure(error));
        match &mut transfer.state {
            State::Group { open: 1, .. } => self.end(group, Ok(())),
            State::Group { open, .. } => *open -= 1,
            _ => {}
        }
    }

    /// The transfer that the application knows: `id`, or the group that it is part of.
    pub fn outermost(&self, id: Key) -> Key {
        match self[id].rare.as_ref().map(|rare| &rare.then) {
            Some(&Then::Group(group)) => self.outermost(group),
            _ => id,
        }
    }

    /// The connection of the transfer `id`, or if it has none, those of its parts.
    pub fn connections_of(&self, id: Key) -> Vec<Key> {
        let parts = || {
            self.all_where(|it| {
                it.connection.is_some()
                    && it
                        .rare
                        .as_ref()
                        .is_some_and(|rare| matches!(rare.then, Then::Group(group) if group == id))
            })
        };
        let all = if self[id].connection.is_some() { vec![id] } else { parts() };
        all.into_iter().flat_map(|it| self[it].connection).collect()
    }

    /// What `id` is made of. `None` if some of that is no longer queued.
    pub fn queued_parts(&self, id: Key) -> Option<Vec<Key>> {
        let (mut next, mut queued) = match self.get(id)?.state {
            State::Queued => (None, vec![id]),
            State::Group { newest, .. } => (newest, Vec::new()),
            _ => return None,
        };
        while let Some(part) = next {
            queued.extend(self.queued_parts(part)?);
            next = self[part].rare.as_ref()?.previous;
        }
        Some(queued)
    }
}
