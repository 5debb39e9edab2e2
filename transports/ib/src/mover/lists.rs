//! Lists of puts or gets. Each piece is a transfer under the list's id, and the last to end reports for all.

use rustc_hash::FxHashMap;
use uct::{Report, TransferId};

/// For each list, how many of its transfers are open, and the worst report of the others.
#[derive(Default)]
pub struct Lists(FxHashMap<TransferId, (usize, Report)>);

impl Lists {
    pub fn begin(&mut self, id: TransferId, transfers: usize) {
        self.0.insert(id, (transfers, Report::Fetched(id, Ok(()))));
    }

    /// What is to be reported now that a transfer with this `id` has ended. It need not be in a list.
    pub fn end(&mut self, id: TransferId, report: Report) -> Option<Report> {
        let Some((open, worst)) = self.0.get_mut(&id) else { return Some(report) };
        // A list that is declined is done again whole, which would hide a failure.
        if matches!(
            (&worst, &report),
            (Report::Fetched(_, Ok(())), _) | (_, Report::Fetched(_, Err(_)))
        ) {
            *worst = report;
        }
        *open -= 1;
        (*open == 0).then(|| self.0.remove(&id))?.map(|(_, worst)| worst)
    }
}
