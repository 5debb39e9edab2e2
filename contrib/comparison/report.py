"""Turns samples into a Markdown table and JSON. A ratio is the peer's time over UCR's, between
samples of one state of the cores, so above 1 means that UCR is faster."""

from __future__ import annotations

import json
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from statistics import median

from .rows import Row
from .runner import Samples, cores
from .states import State, sort

PEERS = ("UCX", "ob1", "UCC")


def machine(with_gpu: bool) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [model[1] if model else platform.machine(), f"{len(cores())} cores"]
    if with_gpu and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        parts.append(subprocess.run(query, capture_output=True, text=True).stdout.strip())
    return ", ".join([*parts, f"Linux {platform.release()}"])


def ratios(times: dict[str, list[float]], peer: str) -> list[float]:
    if peer not in times or "UCR" not in times:
        return []
    return [theirs / ours for theirs, ours in zip(times[peer], times["UCR"], strict=False)]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})" if values else ""


def cells(row: Row, state: State) -> dict[str, str]:
    figures = {name: row.figure(median(values)) for name, values in state.times.items()}
    line = {"Case": row.title, "Cache line": f"{state.line * 1e9:.0f} ns" if state.line else ""}
    line |= {name: figures.pop(name, "") for name in ("UCR", *PEERS)}
    line["Floor"] = "; ".join(f"{floor}: {figure}" for floor, figure in figures.items())
    line |= {f"{peer} ÷ UCR": spread(ratios(state.times, peer)) for peer in PEERS}
    pairs = max(len(ratios(state.times, peer)) for peer in PEERS)
    return line | {"Pairs": str(pairs) if pairs and state.line else ""}


def remarks(states: dict[Row, list[State]]) -> list[str]:
    def rows(test: Callable[[dict[str, list[float]]], bool]) -> list[str]:
        return [row.name for row in states if any(test(state.times) for state in states[row])]

    lists = {
        "Below 0.95 of UCX in every pair of some state": rows(
            lambda times: max(ratios(times, "UCX"), default=1) < 0.95
        ),
        "Slower than ob1 in some state": rows(lambda it: median(ratios(it, "ob1") or [1]) < 1),
        "No samples in one state; use more rounds": [row.name for row in states if not states[row]],
    }
    return [f"{label}: {', '.join(names)}." for label, names in lists.items() if names]


def table(lines: list[dict[str, str]]) -> str:
    columns = [name for name in lines[0] if any(line.get(name) for line in lines)]
    widths = {it: max(len(it), *(len(line.get(it, "")) for line in lines)) for it in columns}
    heading = [{name: name for name in columns}, {name: "-" * widths[name] for name in columns}]
    return "\n".join(
        "| " + " | ".join(line.get(name, "").ljust(widths[name]) for name in columns) + " |"
        for line in heading + lines
    )


def note(rounds: int, hardware: str, ranges: bool = True) -> str:
    detail = "; ratios with their range" * ranges
    return f"Medians of {rounds} alternated rounds{detail}. {hardware}."


def markdown(samples: Samples, rounds: int, hardware: str) -> str:
    states = {row: sort(values) for row, values in samples.items()}
    lines = [cells(row, state) for row in states for state in states[row]]
    if not lines:
        return "\n\n".join(remarks(states))
    return "\n\n".join([table(lines), note(rounds, hardware), *remarks(states)])


def as_json(samples: Samples, rounds: int, hardware: str) -> str:
    rows = [
        {
            "name": row.name,
            "bytes": row.size,
            "samples": {name: list(map(astuple, values)) for name, values in taken.items()},
            "states": [
                {"line": it.line, "ratios": {peer: ratios(it.times, peer) for peer in PEERS}}
                for it in sort(taken)
            ],
        }
        for row, taken in samples.items()
    ]
    return json.dumps({"machine": hardware, "rounds": rounds, "rows": rows}, indent=1) + "\n"
