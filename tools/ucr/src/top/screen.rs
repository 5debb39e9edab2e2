//! The two views of `ucr top`, which fit in 80 columns: all the processes, and one with its peers.

use std::collections::{BTreeMap, VecDeque};

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Paragraph, RenderDirection, Sparkline, Table, TableState};
use ucp::snapshot::{Name, Volume};
use ucs::printable;

use super::rows::{Row, Rows};
use crate::diagnosis::{self, Activity, Process};
use crate::words::{self, bytes, number};

/// The columns that the table of processes takes beside its transports, and those that each of these takes.
const FIXED: u16 = 56;
const TRANSPORT: u16 = 12;
const HISTORY: usize = 512;
const PAGE: u16 = 10;

#[derive(Default)]
pub struct Screen {
    rows: Rows,
    /// The bytes that all have sent each second, the latest first.
    history: VecDeque<u64>,
    list: TableState,
    /// The process whose peers are shown, and the place among them.
    opened: Option<(Name, TableState)>,
}

fn left(text: impl AsRef<[u8]>) -> Line<'static> {
    Line::from(printable(text))
}

fn right(text: impl AsRef<[u8]>) -> Line<'static> {
    left(text).right_aligned()
}

/// Zeros would hide the figures that matter.
fn figure(count: u64, write: fn(u64) -> String) -> Line<'static> {
    if count == 0 { right("·").dark_gray() } else { right(write(count)) }
}

fn per_second(count: u64) -> String {
    bytes(count) + "/s"
}

fn rank(name: &Name) -> Line<'static> {
    right(name.rank.map_or("-".into(), |it| it.to_string()))
}

fn status(activity: Activity) -> Span<'static> {
    Span::from(diagnosis::status(activity)).fg(match activity {
        Activity::Stopped | Activity::Silent => Color::Red,
        Activity::Waiting(_) => Color::Yellow,
        Activity::Away(_) => Color::Blue,
        Activity::Busy => Color::Green,
        Activity::Closed | Activity::Finalizing => Color::DarkGray,
    })
}

fn table<'a>(
    columns: Vec<(Line<'a>, Constraint)>,
    rows: impl Iterator<Item = Vec<Line<'a>>>,
) -> Table<'a> {
    let (headings, widths): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    Table::new(rows.map(widgets::Row::new), widths)
        .header(widgets::Row::new(headings).black().on_cyan())
        .row_highlight_style(Style::new().reversed())
}

impl Screen {
    pub fn update(&mut self, processes: Vec<Process>) {
        let selected = self.selected().map(|it| it.name.clone());
        self.rows.update(processes);
        let place = self.rows.rows.iter().position(|it| Some(&it.name) == selected.as_ref());
        self.list.select(place.or(self.list.selected()).or(Some(0)));
        self.history.push_front(self.total().bytes);
        self.history.truncate(HISTORY);
    }

    fn selected(&self) -> Option<&Row> {
        self.rows.rows.get(self.list.selected()?)
    }

    fn total(&self) -> Volume {
        self.rows.rows.iter().flat_map(|it| it.rates.values().copied()).sum()
    }

    /// Returns whether to go on.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let list = self.opened.as_mut().map_or(&mut self.list, |it| &mut it.1);
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') => return false,
            KeyCode::Down | KeyCode::Char('j') => list.select_next(),
            KeyCode::Up | KeyCode::Char('k') => list.select_previous(),
            KeyCode::PageDown => list.scroll_down_by(PAGE),
            KeyCode::PageUp => list.scroll_up_by(PAGE),
            KeyCode::Home => list.select_first(),
            KeyCode::End => list.select_last(),
            KeyCode::Enter | KeyCode::Right if self.opened.is_none() => {
                self.opened = self.selected().map(|it| (it.name.clone(), TableState::new()))
            }
            KeyCode::Enter | KeyCode::Left | KeyCode::Esc => self.opened = None,
            _ => {}
        }
        true
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let width = usize::from(frame.area().width);
        let findings = self.rows.findings.iter().map(printable).collect::<Vec<_>>().join(" ");
        let findings =
            textwrap::wrap(&findings, width).into_iter().filter(|it| !it.is_empty()).take(4);
        let findings = Vec::from_iter(findings.map(|it| Line::from(it).red().bold()));
        let parts =
            [Length(1), Length(1), Length(findings.len() as u16), Length(1), Fill(1), Length(1)];
        let [title, summary, alarm, _, body, help] = Layout::vertical(parts).areas(frame.area());
        let name = Some(self.rows.title.as_str()).filter(|it| !it.is_empty());
        let name = printable(name.unwrap_or("no process of yours runs on UCR here"));
        frame.render_widget(Line::from(vec!["ucr top  ".cyan().bold(), name.into()]), title);
        let ([figures, chart], total) =
            (Layout::horizontal([Length(36), Fill(1)]).areas(summary), self.total());
        frame.render_widget(
            left(format!("{}, {} messages/s", per_second(total.bytes), number(total.messages))),
            figures,
        );
        let history = self.history.iter().take(chart.width.into());
        frame.render_widget(
            Sparkline::default().data(history).direction(RenderDirection::RightToLeft).cyan(),
            chart,
        );
        frame.render_widget(Paragraph::new(findings), alarm);
        self.opened.take_if(|(name, _)| self.rows.rows.iter().all(|it| it.name != *name));
        let opened = self.opened.as_mut().and_then(|(name, list)| {
            Some((self.rows.rows.iter().find(|it| it.name == *name)?, list))
        });
        let keys = if opened.is_some() { "Esc back" } else { "Enter peers" };
        frame.render_widget(Line::from(format!("↑↓ choose   {keys}   q quit")).dark_gray(), help);
        match opened {
            Some((row, list)) => draw_peers(frame, body, row, list),
            None => frame.render_stateful_widget(
                processes(&self.rows.rows, body.width),
                body,
                &mut self.list,
            ),
        }
    }
}

/// The transports that have no room for a column of their own share the last.
fn processes(rows: &[Row], width: u16) -> Table<'static> {
    let mut used = BTreeMap::<&str, u64>::new();
    for (name, rate) in rows.iter().flat_map(|it| &it.rates) {
        *used.entry(name).or_default() += rate.bytes;
    }
    let (mut own, room) = (
        Vec::from_iter(used.keys().copied()),
        usize::from(width.saturating_sub(FIXED) / TRANSPORT).max(1),
    );
    let has_others = own.len() > room;
    if has_others {
        own.sort_by_key(|name| std::cmp::Reverse(used[name]));
        own.truncate(room - 1);
    }
    let mut columns = vec![
        (right("RANK"), Length(5)),
        (right("PID"), Length(7)),
        (left("STATE"), Length(14)),
        (right("MSG/s"), Length(6)),
    ];
    let headings = own.iter().copied().chain(has_others.then_some("others"));
    columns.extend(headings.map(|name| (right(name), Length(TRANSPORT - 1))));
    columns.extend(["RECV", "UNRC", "SEND", "FALL"].map(|name| (right(name), Length(4))));
    let cells = |row: &Row| {
        let messages = row.rates.values().map(|it| it.messages).sum();
        let mut cells = vec![
            rank(&row.name),
            right(row.name.process.to_string()),
            status(row.activity).into(),
            figure(messages, number),
        ];
        cells.extend(
            own.iter()
                .map(|&name| figure(row.rates.get(name).map_or(0, |it| it.bytes), per_second)),
        );
        let others =
            row.rates.iter().filter(|it| !own.contains(&it.0.as_str())).map(|it| it.1.bytes);
        cells.extend(has_others.then(|| figure(others.sum(), per_second)));
        cells.extend(row.queues.map(|count| figure(count, narrow)));
        cells.push(figure(row.fallbacks, narrow).patch_style(if row.fallbacks > 0 {
            Style::new().red()
        } else {
            Style::new()
        }));
        cells
    };
    table(columns, rows.iter().map(cells))
}

/// In four columns.
fn narrow(count: u64) -> String {
    match count {
        ..10_000 => count.to_string(),
        10_000..1_000_000 => format!("{}k", count / 1000),
        1_000_000..1_000_000_000 => format!("{}M", count / 1_000_000),
        _ => format!("{}G", count / 1_000_000_000),
    }
}

fn draw_peers(frame: &mut Frame, area: Rect, row: &Row, list: &mut TableState) {
    let mut lines = vec![Line::from(vec![
        printable(words::long(&row.name)).bold(),
        "  ".into(),
        status(row.activity),
    ])];
    let details = row.details.iter().take(usize::from(area.height / 2));
    lines.extend(details.map(|(heading, text)| {
        Line::from(vec![format!("{heading:<11}").cyan(), printable(text).into()])
    }));
    let [above, below] = Layout::vertical([Length(lines.len() as u16 + 1), Fill(1)]).areas(area);
    frame.render_widget(Paragraph::new(lines), above);
    let columns = vec![
        (right("PEER"), Length(5)),
        (right("PID"), Length(7)),
        (left("HOST"), Fill(1)),
        (left("PATH"), Fill(1)),
        (right("MSG/s"), Length(6)),
        (right("RATE"), Length(11)),
        (right("SENT"), Length(9)),
    ];
    let rows = row.peers.iter().map(|peer| {
        let (who, place) = (right(peer.name.process.to_string()), left(&peer.name.host));
        let [messages, rate] =
            [figure(peer.rate.messages, number), figure(peer.rate.bytes, per_second)];
        vec![
            rank(&peer.name),
            who,
            place,
            left(&peer.path),
            messages,
            rate,
            figure(peer.sent.bytes, bytes),
        ]
    });
    frame.render_stateful_widget(table(columns, rows), below, list);
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use serde_json::json;

    use super::*;
    use crate::diagnosis::tests::{name, rank as process};

    /// Rank 1 of 2, after sending rank 0 `mebibytes` over each of three transports.
    fn sample(age: f64, mebibytes: u64) -> Vec<Process> {
        let sent = |times: u64| json!({"messages": times * mebibytes * 10, "bytes": (times * mebibytes) << 20});
        let path =
            |name, times| json!({"transport": name, "protocol": "eager", "sent": sent(times)});
        let mut sender = process(1, 2).worker(|it| it["quiet"] = 0.into());
        sender.0["age"] = age.into();
        sender.0["traffic"]["paths"] = json!([path("cma", 1), path("shm", 4), path("tcp", 1)]);
        sender.0["traffic"]["peers"] = json!([{"to": name(0), "sent": sent(6)}]);
        sender.0["traffic"]["fallbacks"] =
            json!([{"from": "cma", "to": "shm", "count": 77, "cause": "no\x1b[2J"}]);
        vec![process(0, 2).receive(1, 5).build(), sender.build()]
    }

    fn lines(screen: &mut Screen, (width, height): (u16, u16)) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        let cells = terminal.backend().buffer().content.chunks(width.into());
        let text = cells.map(|line| String::from_iter(line.iter().map(|it| it.symbol())));
        text.map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
    }

    #[test]
    fn rates_queues_and_peers_fit_in_80_columns() {
        let mut screen = Screen::default();
        screen.update(sample(10.0, 100));
        screen.update(sample(12.0, 300));
        let list = lines(&mut screen, (80, 24));
        assert_eq!(list[3], "RANK PID STATE MSG/s shm others RECV UNRC SEND FALL");
        assert_eq!(list[4], "0 100 waiting 30 s · · · 1 · · ·");
        assert_eq!(list[5], "1 101 at work 6 k 400 MiB/s 200 MiB/s · · · 77");

        assert!(screen.press(KeyCode::Down.into()) && screen.press(KeyCode::Enter.into()));
        let peers = lines(&mut screen, (80, 24));
        assert!(peers.contains(&"0 100 node shm 6 k 600 MiB/s 1.76 GiB".into()), "{peers:#?}");
        assert!(
            peers.contains(&r"fallback 77 by shm instead of cma: no\u{1b}[2J".into()),
            "{peers:#?}"
        );
        assert_eq!(lines(&mut screen, (1, 1)).len(), 1);

        screen.update(Vec::new());
        assert_eq!(lines(&mut screen, (80, 24))[0], "ucr top no process of yours runs on UCR here");
        assert!(!screen.press(KeyCode::Char('q').into()));
    }
}
