//! The report as one page that loads nothing. Every name and cause in it is escaped.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use ucp::snapshot::Volume;

use super::heat;
use super::summary::{Record, Summary};
use crate::words::{self, bytes, counted, duration, number};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
/// How many of the busiest pairs are listed.
const PAIRS: usize = 5;
const TITLE_END: &str = " · UCR report";

/// Whether `text` is the start of such a page.
pub fn begins(text: &str) -> bool {
    let title = text.split_once("</title>");
    text.starts_with(DOCTYPE.0) && title.is_some_and(|it| it.0.ends_with(TITLE_END))
}

pub fn render(summary: &Summary) -> String {
    let title = match summary.programs.len() {
        0 => "No process ran on UCR".into(),
        _ => words::listed(
            summary.programs.iter().take(3).cloned().collect(),
            summary.programs.len().saturating_sub(3),
        ),
    };
    let by = |key: fn(&ucp::snapshot::PathVolume) -> &String| {
        let mut sums = BTreeMap::<_, Volume>::new();
        summary.paths.iter().for_each(|it| *sums.entry(key(it).clone()).or_default() += it.sent);
        sums
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) (TITLE_END) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (header(summary, &title))
                (notices(summary))
                @if summary.sent.messages > 0 {
                    main {
                        section { h2 { "Who sent how much to whom" } (heat::map(&summary.processes)) }
                        div.stack {
                            section { h2 { "Message sizes" } (sizes(summary)) }
                            section {
                                table.shares {
                                    (shares("Transport", by(|it| &it.transport), summary.sent))
                                    (shares("Protocol", by(|it| &it.protocol), summary.sent))
                                    (shares("Memory", summary.memory.clone(), summary.sent))
                                }
                            }
                        }
                    }
                    section { h2 { "Fallbacks" } (fallbacks(summary)) }
                    section { table.shares { (shares("Busiest pairs", pairs(summary), summary.sent)) } }
                } @else {
                    section { "No message went through UCR. MPICH gives it those within a host only with MPIR_CVAR_NOLOCAL=1." }
                }
                footer {
                    "Messages, puts and gets count in the direction of their data, an MPI's own too. Not counted: what "
                    "UCR's collectives move through shared memory, loads and stores on mapped memory, and atomics "
                    "that no adapter carries. "
                    "UCR " (env!("CARGO_PKG_VERSION")) "."
                }
                div #tip hidden {}
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    page.into_string()
}

fn header(summary: &Summary, title: &str) -> Markup {
    let hosts =
        std::collections::BTreeSet::from_iter(summary.processes.iter().map(|it| &it.name.host));
    let noun = if summary.ranks.is_some() { "rank" } else { "process" };
    let fallbacks = summary.fallbacks.iter().fold(0u64, |sum, it| sum.saturating_add(it.count));
    let ending = match (summary.exit_status, summary.signal) {
        (Some(status), _) => format!(" · exit status {status}"),
        (_, Some(signal)) => format!(" · ended by signal {signal}"),
        _ => String::new(),
    };
    html! {
        header {
            div {
                h1 { (title) }
                p.note {
                    (counted(summary.processes.len(), noun)) " on " (counted(hosts.len(), "host"))
                    " · " (duration(summary.seconds)) (ending)
                    @if summary.start > 0.0 { time data-start=(summary.start) {} }
                }
            }
            dl {
                div title={ (summary.sent.bytes) " bytes" } { dd { (bytes(summary.sent.bytes)) } dt { "sent" } }
                div title=(summary.sent.messages) { dd { (number(summary.sent.messages)) } dt { "messages" } }
                div title="The most that one process took part in" { dd { (number(summary.collectives)) } dt { "UCR collectives" } }
                div.alarm[fallbacks > 0] { dd { (number(fallbacks)) } dt { "fallbacks" } }
            }
        }
    }
}

fn notices(summary: &Summary) -> Markup {
    let with = |record| {
        Vec::from_iter(summary.processes.iter().filter(|it| it.record == record).map(|it| &it.name))
    };
    let (partial, missing) = (with(Record::Partial), with(Record::Missing));
    let unknown = (summary.ranks.unwrap_or(0) as usize).saturating_sub(summary.processes.len());
    html! {
        @if !summary.is_complete {
            section.notice {
                h2 { "This report is incomplete" }
                @if !partial.is_empty() {
                    p { "Killed or still running, so up to 15 s of traffic is missing: " (words::names(partial)) "." }
                }
                @if !missing.is_empty() { p { "Known only as a receiver: " (words::names(missing)) "." } }
                @if unknown > 0 { p { "Nothing is known of " (counted(unknown, "rank")) ". All hosts must share the report's folder." } }
                @for finding in &summary.findings { p { b { "When last seen: " } (finding.text) } }
            }
        }
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn sizes(summary: &Summary) -> Markup {
    let counts =
        BTreeMap::from_iter(summary.sizes.iter().map(|it| (it.from.max(1).ilog2(), it.messages)));
    let (most, last) = (
        counts.values().copied().max().unwrap_or(0),
        counts.keys().next_back().copied().unwrap_or(0),
    );
    html! {
        div.sizes {
            @for log in 0..=last.max(20) {
                @let (count, from) = (counts.get(&log).copied().unwrap_or(0), (1u64 << log) & !1);
                div title={ (counted(count as usize, "message")) " of at least " (bytes(from)) " and under " (bytes((1u64 << log).saturating_mul(2))) } {
                    @if count > 0 {
                        @if count == most { small { (number(count)) } }
                        i style={ "height:" (format!("{:.1}", percent(count, most))) "%" } {}
                    }
                    @if log % 5 == 0 { span { (bytes(from)) } }
                }
            }
        }
    }
}

/// Rows with a bar each, the most bytes first.
fn shares(heading: &str, rows: impl IntoIterator<Item = (String, Volume)>, all: Volume) -> Markup {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|it| std::cmp::Reverse(it.1.bytes));
    html! {
        tbody {
            tr { th colspan="2" { (heading) } th { "bytes" } th { "messages" } }
            @for (name, sent) in rows {
                tr {
                    td { (name) }
                    td.bar { i style={ "width:" (format!("{:.1}", percent(sent.bytes, all.bytes))) "%" } {} }
                    td title=(sent.bytes) { (bytes(sent.bytes)) }
                    td title=(sent.messages) { (number(sent.messages)) }
                }
            }
        }
    }
}

fn pairs(summary: &Summary) -> Vec<(String, Volume)> {
    let mut busiest = Vec::new();
    for (from, process) in summary.processes.iter().enumerate() {
        busiest.extend(
            process.to.iter().map(|&(to, messages, bytes)| (from, to, Volume { messages, bytes })),
        );
        busiest.sort_by_key(|it| std::cmp::Reverse(it.2.bytes));
        busiest.truncate(PAIRS);
    }
    let name = |place: usize| words::short(&summary.processes[place].name);
    busiest
        .into_iter()
        .map(|(from, to, sent)| (format!("{} → {}", name(from), name(to)), sent))
        .collect()
}

fn fallbacks(summary: &Summary) -> Markup {
    html! {
        @for it in &summary.fallbacks {
            div.fallback {
                p {
                    b { (counted(it.count as usize, "message")) " took " (it.to) " instead of " (it.from) }
                    span.note { " · " (words::names(it.processes.iter().map(|&it| &summary.processes[it].name))) }
                }
                dl { dt { "Cause" } dd { (it.cause) } dt { "Remedy" } dd { (it.remedy) } }
            }
        }
        @if summary.fallbacks.is_empty() { p.note { "None: every message took the path that was chosen for it." } }
    }
}
