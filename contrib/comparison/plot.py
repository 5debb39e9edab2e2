"""Latency and bandwidth against size, as SVG with logarithmic axes."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import median

from .rows import PATHS, size_text
from .runner import Samples
from .states import ALIKE

COLOURS = {"UCR": "#d55e00", "UCX": "#0072b2", "ob1": "#777777", "UCC": "#009e73"}
LEFT, RIGHT, TOP, BOTTOM = 60, 610, 40, 320

Series = dict[str, list[tuple[int, float]]]


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def line(points: list[tuple[float, float]], colour: str = "#ddd", width: int = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def chart(title: str, series: Series) -> str:
    sizes, values = zip(*(point for points in series.values() for point in points), strict=True)
    first, last = math.log2(min(sizes)), math.log2(max(sizes))
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(size) - first) / (last - first)

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low)

    parts = ['<rect width="100%" height="100%" fill="white"/>', text(LEFT, 24, title, "start")]
    for value in (10.0**power for power in range(low, high + 1)):
        parts.append(line([(LEFT, y(value)), (RIGHT, y(value))]))
        parts.append(text(LEFT - 6, y(value) + 4, f"{value:g}", "end"))
    stride = max(1, math.ceil((last - first) / 7))
    for size in (1 << power for power in range(math.ceil(first), int(last) + 1, stride)):
        parts.append(line([(x(size), TOP), (x(size), BOTTOM)]))
        parts.append(text(x(size), BOTTOM + 18, size_text(size)))
    for index, (library, points) in enumerate(series.items()):
        parts.append(line([(x(size), y(value)) for size, value in points], COLOURS[library], 2))
        parts.append(text(RIGHT - 90 + 45 * index, 24, library, "end", COLOURS[library]))
    frame = 'viewBox="0 0 640 350" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def write_plots(samples: Samples, folder: Path) -> None:
    """Writes PATH-pingpong.svg and PATH-stream.svg wherever two or more sizes were measured.

    They show the usual state of the cores, and leave out a size that was not sampled in it."""
    usual = median(it.most_line for row in samples.values() for own in row.values() for it in own)
    quantities = {"pingpong": "one-way latency, µs", "stream": "bandwidth, GB/s"}
    for path, path_title in PATHS.items():
        for pattern, quantity in quantities.items():
            rows = sorted(r for r in samples if (r.path, r.pattern) == (path, pattern) and r.size)
            if len(rows) < 2:
                continue
            series: Series = {name: [] for name in COLOURS if name in samples[rows[0]]}
            for library, points in series.items():
                for row in rows:
                    times = [
                        it.seconds
                        for it in samples[row][library]
                        if usual / ALIKE <= it.least_line and it.most_line <= usual * ALIKE
                    ]
                    if not times:
                        continue
                    seconds = median(times)
                    value = seconds * 1e6 if pattern == "pingpong" else row.size / seconds / 1e9
                    points.append((row.size, value))
            series = {name: points for name, points in series.items() if points}
            drawing = chart(f"{path_title}: {quantity}", series)
            (folder / f"{path}-{pattern}.svg").write_text(drawing, encoding="utf-8")
