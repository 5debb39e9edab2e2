//! Each connection's transfers, so that ending one connection costs nothing for those of the others.

use ucs::slab::Key;

/// A doubly linked list for each connection.
#[derive(Default)]
pub struct ByConnection {
    /// By a connection's slot, how many transfers it has, and the newest.
    lists: Vec<(u32, Option<Key>)>,
    /// By a transfer's slot.
    neighbours: Vec<Neighbours>,
}

#[derive(Clone, Copy, Default)]
struct Neighbours {
    older: Option<Key>,
    newer: Option<Key>,
}

fn entry<T: Clone + Default>(by_slot: &mut Vec<T>, key: Key) -> &mut T {
    if by_slot.len() <= key.slot() {
        by_slot.resize(key.slot() + 1, T::default());
    }
    &mut by_slot[key.slot()]
}

impl ByConnection {
    pub fn add(&mut self, connection: Key, transfer: Key) {
        let (count, newest) = entry(&mut self.lists, connection);
        *count += 1;
        let older = newest.replace(transfer);
        *entry(&mut self.neighbours, transfer) = Neighbours { older, newer: None };
        older.into_iter().for_each(|it| self.neighbours[it.slot()].newer = Some(transfer));
    }

    /// Takes out a transfer that was added to `connection`.
    pub fn remove(&mut self, connection: Key, transfer: Key) {
        let (count, newest) = &mut self.lists[connection.slot()];
        *count -= 1;
        let Neighbours { older, newer } = self.neighbours[transfer.slot()];
        *newer.map_or(newest, |it| &mut self.neighbours[it.slot()].older) = older;
        older.into_iter().for_each(|it| self.neighbours[it.slot()].newer = newer);
    }

    pub fn count(&self, connection: Key) -> u32 {
        self.lists.get(connection.slot()).map_or(0, |&(count, _)| count)
    }

    /// The newest first.
    pub fn iter(&self, connection: Key) -> impl Iterator<Item = Key> {
        let newest = self.lists.get(connection.slot()).and_then(|&(_, newest)| newest);
        std::iter::successors(newest, |it| self.neighbours[it.slot()].older)
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use crate::data::Buffer;
    use crate::request::{Pool, Requests};

    #[test]
    fn a_connection_has_its_open_transfers_oldest_first() {
        let (mut requests, mut slab) = (Requests::new(Pool::new()), Slab::default());
        let mut model = [(); 3].map(|()| (slab.insert(()), Vec::new()));
        for step in 0..3000usize {
            let (connection, open) = &mut model[step * step / 7 % 3];
            if step % 5 < 3 || open.is_empty() {
                open.push(requests.open_on(*connection, Buffer::empty()));
            } else {
                let id = open.remove([0, open.len() / 2, open.len() - 1][step % 3]);
                requests.finish(id);
                requests.hand_over(id);
            }
            assert_eq!(requests.of(*connection, |_| true), *open);
            assert_eq!(requests.count(*connection) as usize, open.len());
        }
    }
}
