//! The records that wait for the owner to notify them.

use super::{Queue, Record, Stage};

#[derive(Default)]
pub struct Due {
    queue: Queue,
    /// The last that a flush must follow. Handlers may each flush in front of a long backlog, so it is not searched for.
    last_ended: Option<Record>,
}

impl Due {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.first().is_none()
    }

    #[inline(always)]
    pub fn last(&self) -> Option<Record> {
        self.queue.last()
    }

    /// Whether one is an operation's that is over, short receives aside.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.last_ended.is_some()
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        if matches!(record.stage(), Stage::Over | Stage::Unpack) {
            self.last_ended = Some(record);
        }
        self.queue.push(record);
    }

    /// Gives the next turn to a record that only keeps a place.
    pub fn push_front(&mut self, record: Record) {
        debug_assert!(matches!(record.stage(), Stage::Arrival | Stage::Knock));
        self.queue.push_front(record);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Record> {
        let record = self.queue.pop()?;
        self.last_ended.take_if(|last| *last == record);
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::request::Pool;

    #[test]
    fn it_knows_whether_any_of_its_records_has_ended() {
        let (pool, mut due, mut model) = (Pool::new(), Due::default(), VecDeque::new());
        let stages = [Stage::Filled, Stage::Over, Stage::Arrival, Stage::Filled, Stage::Unpack];
        for step in 0..2000usize {
            if step * step / 11 % 2 == 0 && model.len() < 4 {
                let record = pool.record_for(None);
                record.set_stage(stages[step / 3 % stages.len()]);
                due.push(record);
                model.push_back(record);
            } else {
                assert!(due.pop() == model.pop_front());
            }
            let has_ended =
                model.iter().any(|it| matches!(it.stage(), Stage::Over | Stage::Unpack));
            assert_eq!(
                (due.has_ended(), due.is_empty()),
                (has_ended, model.is_empty()),
                "step {step}"
            );
        }
    }
}
