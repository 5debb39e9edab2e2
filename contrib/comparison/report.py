"""Turns samples into a Markdown table and JSON. A ratio is the peer's time over UCR's, taken within
each round, so above 1 means that UCR is faster."""

from __future__ import annotations

import json
import platform
import re
import shutil
import subprocess
from pathlib import Path
from statistics import median

from .rows import TARGETS, Row
from .runner import Samples, cores

PEERS = ("UCX", "ob1")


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
    return [theirs / ours for theirs, ours in zip(times[peer], times["UCR"], strict=True)]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})" if values else ""


def verdicts(row: Row, times: dict[str, list[float]]) -> dict[str, bool]:
    over_ucx = ratios(times, "UCX")
    goals = zip(("First", "Tuned"), TARGETS.get(row, (None, None)), strict=True)
    return {name: median(over_ucx) >= goal for name, goal in goals if goal and over_ucx}


def cells(row: Row, times: dict[str, list[float]]) -> dict[str, str]:
    figures = {name: row.figure(median(values)) for name, values in times.items()}
    line = {"Case": row.title} | {name: figures.pop(name, "") for name in ("UCR", *PEERS)}
    line["Floor"] = "; ".join(f"{floor}: {figure}" for floor, figure in figures.items())
    line |= {f"{peer} ÷ UCR": spread(ratios(times, peer)) for peer in PEERS}
    met = verdicts(row, times)
    for name, goal in zip(("First", "Tuned"), TARGETS.get(row, (None, None)), strict=True):
        line[name] = f"{goal:g} {'met' if met[name] else '**missed**'}" if name in met else ""
    return line


def losses(samples: Samples) -> list[str]:
    clearly_slower = [
        row.name for row, times in samples.items() if max(ratios(times, "UCX"), default=1) < 0.95
    ]
    behind_ob1 = [
        row.name for row, times in samples.items() if median(ratios(times, "ob1") or [1]) < 1
    ]
    lists = {"Below 0.95 of UCX in every round": clearly_slower, "Slower than ob1": behind_ob1}
    return [f"{label}: {', '.join(names)}." for label, names in lists.items() if names]


def markdown(samples: Samples, rounds: int, hardware: str) -> str:
    lines = [cells(row, times) for row, times in samples.items()]
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    widths = {name: max(len(name), *(len(line[name]) for line in lines)) for name in columns}
    heading = [{name: name for name in columns}, {name: "-" * widths[name] for name in columns}]
    table = "\n".join(
        "| " + " | ".join(line[name].ljust(widths[name]) for name in columns) + " |"
        for line in heading + lines
    )
    note = f"Medians of {rounds} alternated rounds; ratios of time with their range. {hardware}."
    return "\n\n".join([table, note, *losses(samples)])


def as_json(samples: Samples, rounds: int, hardware: str) -> str:
    rows = [
        {
            "name": row.name,
            "bytes": row.size,
            "seconds_per_message": times,
            "ratio": {peer: median(values) for peer in PEERS if (values := ratios(times, peer))},
            "met": verdicts(row, times),
        }
        for row, times in samples.items()
    ]
    return json.dumps({"machine": hardware, "rounds": rounds, "rows": rows}, indent=1) + "\n"
