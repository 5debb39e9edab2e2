//! A worker's connections, by key and by their peers' names.

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;
use ucs::slab::{Key, Slab};
use ucs::{Error, ErrorKind};

use super::{Connection, Parts, Phase};
use crate::address::Address;
use crate::endpoint::EndpointId;
use crate::wireup::Known;

#[derive(Default)]
pub struct Connections {
    all: Slab<Connection>,
    by_name: FxHashMap<u64, Key>,
    /// How many endpoints have been made to each worker. It outlives their connection, as the peer's count does,
    /// until that worker says that it is closing.
    made: FxHashMap<u64, u32>,
}

impl Connections {
    #[inline(always)]
    pub fn get(&mut self, key: Key) -> Option<&mut Connection> {
        self.all.get_mut(key)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.all.values_mut()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.all.keys_where(|_| true)
    }

    /// The live connection with this name.
    pub fn known(&self, name: u64) -> Option<Known> {
        let connection =
            self.all.get(*self.by_name.get(&name)?).filter(|it| it.failure().is_none())?;
        Some(Known {
            connection: connection.key,
            is_paired: connection.is_paired,
            is_open: connection.is_open(),
        })
    }

    /// A new connection, which takes the name from any other.
    pub fn add(&mut self, name: u64, parts: &mut Parts) -> Key {
        let named = NonZeroU64::new(name).unwrap_or(NonZeroU64::MAX);
        let key = self.all.insert_with(|key| Connection::new(key, named, false));
        self.all[key].endpoints.set_made(self.made.get(&name).copied().unwrap_or(0));
        if let Some(replaced) = self.by_name.insert(name, key) {
            self.all[replaced].discard_unread(parts);
            parts.reactor.review(replaced);
        }
        key
    }

    /// A handle on the one endpoint of a new connection that is being made through a listener.
    pub fn add_paired(&mut self, name: u64, parts: &mut Parts) -> EndpointId {
        let key = self.add(name, parts);
        let (connection, endpoint) = (&mut self.all[key], EndpointId::new(key, 0, false));
        (connection.is_paired, connection.phase) = (true, Phase::Dialling);
        connection.endpoints.set_made(1);
        connection.endpoints.retain(endpoint.number());
        endpoint
    }

    /// A handle on the next endpoint to the worker at `address`.
    pub fn add_endpoint(
        &mut self,
        address: &Address,
        is_crossed: bool,
        parts: &mut Parts,
    ) -> EndpointId {
        // A peer whose failure the application could see gets a fresh try, unless it has left bytes for this endpoint.
        let made = self.made.get(&address.id).copied().unwrap_or(0);
        let is_usable = |it: &mut Connection| {
            let next = it.endpoints.find_stream(EndpointId::new(it.key, made, is_crossed).number());
            next.is_some_and(|stream| stream.is_unclaimed())
                || it.failure().is_none()
                || (it.endpoints.handles() == 0 && it.has_unread())
        };
        let known =
            self.by_name.get(&address.id).copied().filter(|&key| is_usable(&mut self.all[key]));
        let key = known.unwrap_or_else(|| self.add(address.id, parts));
        let (connection, made) = (&mut self.all[key], self.made.entry(address.id).or_default());
        let endpoint = EndpointId::new(key, *made, is_crossed);
        *made = made.wrapping_add(1);
        connection.address.get_or_insert_with(|| address.clone().into());
        connection.endpoints.set_made(*made);
        connection.endpoints.retain(endpoint.number());
        endpoint
    }

    /// Finishes a failure that had to wait, and returns whether it did. Lets go of a connection that nothing keeps.
    pub fn review(&mut self, key: Key, parts: &mut Parts) -> bool {
        let Some(connection) = self.all.get_mut(key) else { return false };
        let has_failed = connection.finish_closing(parts);
        let (is_spent, name) = (connection.is_spent(parts), connection.name.get());
        connection.settle(parts);
        if is_spent {
            parts.unflushed.remove(&key);
            // Other failures are of the connection, and end with it.
            let refusal =
                connection.refusal.take().filter(|it| it.kind() == ErrorKind::AccessDenied);
            parts.refusal = parts.refusal.take().or(refusal);
            if self.by_name.get(&name) == Some(&key) {
                self.by_name.remove(&name);
                if connection.has_heard_gone {
                    self.made.remove(&name);
                }
            }
            self.all.remove(key);
        }
        has_failed
    }

    /// A forked child's connections: each of these, failed with `error`.
    pub fn inherit(&mut self, error: &Error) -> Self {
        self.iter().for_each(|connection| connection.inherit(error));
        Self { all: std::mem::take(&mut self.all), ..Self::default() }
    }
}
