"""A short report: for each path, a line for each size and a column for each pattern."""

from __future__ import annotations

from collections import defaultdict
from statistics import median

from .report import PEERS, note, table
from .rows import MIB, PATHS, PATTERNS, Row, digits, size_text
from .runner import Samples
from .states import Sample, sort

# Rows of this size take most of the time, and the state of the cores moves them little.
LONG = 16 * MIB


def cell(row: Row, samples: dict[str, list[Sample]]) -> str:
    """UCR's time and the fastest peer's over it, in the state in which most libraries were seen."""
    states = [state.times for state in sort(samples)]
    if row.size >= LONG:
        states = [{name: [it.seconds for it in values] for name, values in samples.items()}]
    if not (states := [times for times in states if "UCR" in times and len(times) > 1]):
        return "no common state"
    times = max(states, key=lambda it: (len(it), sum(map(len, it.values()))))
    ours, theirs = median(times["UCR"]), min(median(times[it]) for it in PEERS if it in times)
    return f"{digits(ours * 1e6)} ({theirs / ours:.2f})"


def markdown(samples: Samples, rounds: int, hardware: str) -> str:
    paths: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for row, values in samples.items():
        title = PATTERNS[row.pattern].replace(", {} each", "").replace("{} ", "")
        paths[row.path][row.size][title] = cell(row, values)
    tables = []
    for path, sizes in paths.items():
        blank = {title: "" for cells in sizes.values() for title in cells}
        lines = [{PATHS[path]: size_text(size)} | blank | sizes[size] for size in sorted(sizes)]
        tables.append(table(lines))
    legend = "Each cell is UCR's time in µs, and in brackets the fastest peer's divided by it."
    once = f"Sizes from {size_text(LONG)} were sampled once."
    return "\n\n".join([*tables, f"{legend} {once} {note(rounds, hardware, ranges=False)}"])
