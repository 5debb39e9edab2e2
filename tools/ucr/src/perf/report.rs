//! The results: a table that grows as they come, or one JSON object at the end.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use ucs::settings::Size;
use ucs::{Error, Result};

use super::child::Processors;
use super::plan::Plan;
use super::trial::Measured;
use crate::print;

pub struct Report {
    is_json: bool,
    processors: Option<Processors>,
    /// It is drawn between trials, by no thread of its own, and only on a terminal.
    bar: ProgressBar,
    results: Vec<Value>,
    checked: usize,
}

impl Report {
    pub fn start(is_json: bool, rows: usize, processors: Option<Processors>) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}");
        let bar = ProgressBar::new(rows as u64)
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        let report = Self { is_json, processors, bar, results: Vec::new(), checked: 0 };
        let place = match processors {
            Some(Processors { here, peer }) if here == peer => {
                format!(", both ends on processor {here}: they take turns, so expect poor figures")
            }
            Some(Processors { here, peer }) => format!(", on processors {here} and {peer}"),
            None => String::new(),
        };
        let build = if cfg!(debug_assertions) { " (a debug build)" } else { "" };
        report.line(format!("UCR {}{build}{place}", env!("CARGO_PKG_VERSION")))?;
        Ok(report)
    }

    fn line(&self, line: String) -> Result<()> {
        if self.is_json { Ok(()) } else { self.bar.suspend(|| print(line)) }
    }

    pub fn begin(&self, route: &str, plan: &Plan, is_first: bool) -> Result<()> {
        self.bar.set_message(format!("{route}: {plan}"));
        if is_first {
            let [here, peer] = plan.memory;
            self.line(format!("\n{route}: {here} memory to {peer} memory"))?;
            self.line(row([
                "",
                "size",
                "p50 µs",
                "p99 µs",
                "p99.9 µs",
                "million/s",
                "GB/s",
                "path",
            ]))?;
        }
        Ok(())
    }

    pub fn add(&mut self, route: &str, plan: &Plan, measured: &Measured) -> Result<()> {
        let Measured { samples, legs, rate, checked, paths, fallback } = measured;
        let latency = |share| samples.value_at_quantile(share) as f64 / f64::from(*legs);
        let bandwidth = rate * plan.size as f64;
        self.bar.inc(1);
        self.checked += checked;
        self.results.push(json!({
            "transport": route,
            "test": plan.test.to_string(),
            "size": plan.size,
            "memory": plan.memory.map(|kind| kind.to_string()),
            "window": plan.window.min(plan.slots()),
            "latency_ns": {
                "samples": samples.len(),
                "min": latency(0.0),
                "p50": latency(0.5),
                "p90": latency(0.9),
                "p99": latency(0.99),
                "p99.9": latency(0.999),
                "max": latency(1.0),
            },
            "operations_per_second": rate,
            "bytes_per_second": bandwidth,
            "checked_bytes": checked,
            "paths": paths,
            "fallback": fallback,
        }));
        // A percentile that no sample lies beyond would only repeat the slowest.
        let percentile = |share: f64, least| match samples.len() >= least {
            true => figure(latency(share) / 1e3),
            false => "-".into(),
        };
        self.line(row([
            &plan.test.to_string(),
            &Size(plan.size).to_string(),
            &percentile(0.5, 1),
            &percentile(0.99, 100),
            &percentile(0.999, 1000),
            &figure(rate / 1e6),
            &figure(bandwidth / 1e9),
            &paths.join(", "),
        ]))?;
        fallback.iter().try_for_each(|reason| self.line(format!("    fell back: {reason}")))
    }

    pub fn finish(self, unusable: &[(&str, Error)]) -> Result<()> {
        self.bar.finish_and_clear();
        if self.is_json {
            let unusable =
                unusable.iter().map(|it| json!({"name": it.0, "reason": it.1.to_string()}));
            let all = json!({
                "version": env!("CARGO_PKG_VERSION"),
                "processors": self.processors.map(|it| [it.here, it.peer]),
                "results": self.results,
                "unusable": Value::from_iter(unusable),
            });
            return print(format_args!("{all:#}"));
        }
        print(format_args!("\nAll {} MB arrived intact.", figure(self.checked as f64 / 1e6)))?;
        unusable.iter().try_for_each(|(name, why)| print(format_args!("{name} is unusable: {why}")))
    }
}

fn row([test, size, median, high, highest, rate, bandwidth, path]: [&str; 8]) -> String {
    format!(
        "  {test:<10}{size:>10}{median:>9}{high:>9}{highest:>9}{rate:>11}{bandwidth:>9}  {path}"
    )
}

/// Three significant digits, as far as five decimals allow.
pub fn figure(value: f64) -> String {
    if value > 0.0 && value < 1e-5 {
        return "<0.00001".into();
    }
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 5.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}
