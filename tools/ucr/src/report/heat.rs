//! The map of who sent how much to whom. It is one path for each shade, and needs its script only under the pointer.

use std::fmt::Write;

use maud::{Markup, html};
use ucp::snapshot::Volume;

use super::summary::Process;
use crate::words::{self, bytes};

/// The most rows. In a larger job a row is several processes.
const ROWS: usize = 256;
/// Up to this many rows, each cell shows its amount.
const LABELLED: usize = 8;
const TICKS: usize = 16;
/// As many as the style sheet has.
const SHADES: usize = 9;
/// In the picture's units.
const SIDE: f64 = 480.0;

struct Grid<'a> {
    rows: Vec<&'a [Process]>,
    cells: Vec<Vec<Volume>>,
    /// The fewest and the most bytes of a cell that has any.
    range: (u64, u64),
}

impl<'a> Grid<'a> {
    fn new(processes: &'a [Process]) -> Self {
        let each = processes.len().div_ceil(ROWS).max(1);
        let rows = Vec::from_iter(processes.chunks(each));
        let mut cells = vec![vec![Volume::default(); rows.len()]; rows.len()];
        for (from, process) in processes.iter().enumerate() {
            for &(to, messages, bytes) in &process.to {
                cells[from / each][to / each] += Volume { messages, bytes };
            }
        }
        let amounts = || cells.iter().flatten().map(|it| it.bytes).filter(|&it| it > 0);
        let range = (amounts().min().unwrap_or(0), amounts().max().unwrap_or(0));
        Self { rows, cells, range }
    }

    /// On a logarithmic scale that spans at least a factor of ten, so that an even load looks even.
    fn shade(&self, cell: Volume) -> Option<usize> {
        let log = |bytes: u64| (bytes.max(1) as f64).ln();
        let (least, most) = (log(self.least()), log(self.range.1));
        let part = (log(cell.bytes) - least) / (most - least).max(f64::EPSILON);
        (cell.messages > 0).then(|| ((part * SHADES as f64) as usize).min(SHADES - 1))
    }

    fn least(&self) -> u64 {
        self.range.0.min(self.range.1 / 10)
    }

    fn paths(&self) -> [String; SHADES] {
        let mut paths = <[String; SHADES]>::default();
        for (y, row) in self.cells.iter().enumerate() {
            let mut x = 0;
            for run in row.chunk_by(|&a, &b| self.shade(a) == self.shade(b)) {
                if let Some(shade) = self.shade(run[0]) {
                    let _ = write!(paths[shade], "M{x} {y}h{0}v1h-{0}z", run.len());
                }
                x += run.len();
            }
        }
        paths
    }

    /// For the script: each row's name, and its cells that are not empty.
    fn data(&self) -> String {
        let row = |(processes, cells): (&&[Process], &Vec<Volume>)| {
            let name = match processes {
                [one] => words::long(&one.name),
                _ => words::names(processes.iter().map(|it| &it.name)),
            };
            let cells = (0u64..).zip(cells).filter(|it| it.1.messages > 0);
            (name, Vec::from_iter(cells.map(|(x, it)| [x, it.messages, it.bytes])))
        };
        serde_json::json!(Vec::from_iter(self.rows.iter().zip(&self.cells).map(row))).to_string()
    }
}

pub fn map(processes: &[Process]) -> Markup {
    let grid = Grid::new(processes);
    let count = grid.rows.len();
    let cell = SIDE / count.max(1) as f64;
    let middle = |place: usize| format!("{:.1}", (place as f64 + 0.5) * cell);
    let ticks = grid.rows.iter().enumerate().step_by(count.div_ceil(TICKS).next_power_of_two());
    let labelled = grid.cells.iter().enumerate().filter(|_| count <= LABELLED);
    let side = if processes.iter().all(|it| it.name.rank.is_some()) { "rank" } else { "process" };
    html! {
        svg viewBox="-58 -42 546 526" role="img" aria-label="The bytes from each sender to each receiver" {
            text.axis x=(SIDE / 2.0) y="-31" { "to " (side) }
            text.axis transform="rotate(-90)" x=(-SIDE / 2.0) y="-49" { "from " (side) }
            @for (place, row) in ticks {
                @let label = row[0].name.rank.unwrap_or(place as u32);
                text x=(middle(place)) y="-11" { (label) }
                text.left x="-7" y=(middle(place)) { (label) }
            }
            g transform={ "scale(" (cell) ")" } shape-rendering="crispEdges" {
                rect #grid width=(count) height=(count) data-rows=(grid.data()) {}
                @for (shade, path) in grid.paths().iter().enumerate() {
                    path class={ "shade" (shade) } d=(path) {}
                }
            }
            @for (y, row) in labelled {
                @for (x, &it) in row.iter().enumerate().filter(|it| it.1.messages > 0) {
                    text.amount.light[grid.shade(it) > Some(SHADES / 2)] x=(middle(x)) y=(middle(y)) { (bytes(it.bytes)) }
                }
            }
        }
        div.legend {
            (bytes(grid.least()))
            span { @for shade in 0..SHADES { i class={ "shade" (shade) } {} } }
            (bytes(grid.range.1))
        }
        @if let Some(first @ [_, _, ..]) = grid.rows.first() {
            p.note { "Each row and column is " (first.len()) " processes. The JSON has each pair." }
        }
    }
}
