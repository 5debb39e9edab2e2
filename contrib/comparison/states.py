"""Sorts samples by the state of the cores.

The cores of a virtual machine share a cache in some seconds and not in others, which moves a short
message's time by a factor of three. The time that one cache line takes between them tells which.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

# Times of a cache line that differ by less than this factor belong to one state.
ALIKE = 1.5


@dataclass(frozen=True)
class Sample:
    """Seconds per message, and the least and most that the line took meanwhile; 0 if not timed."""

    seconds: float
    least_line: float
    most_line: float


@dataclass(frozen=True)
class State:
    """The time of a cache line, and each library's and floor's seconds in their order."""

    line: float
    times: dict[str, list[float]]


def sort(samples: dict[str, list[Sample]]) -> list[State]:
    """The states in which the first library and another were sampled, if there is another."""
    left = [
        (name, sample)
        for name, values in samples.items()
        for sample in values
        if sample.most_line <= ALIKE * sample.least_line
    ]
    states = []
    while left:
        limit = ALIKE * min(sample.least_line for _, sample in left)
        alike = [(name, sample) for name, sample in left if sample.least_line <= limit]
        left = [(name, sample) for name, sample in left if sample.least_line > limit]
        times = defaultdict(list)
        for name, sample in alike:
            times[name].append(sample.seconds)
        if next(iter(samples)) in times and len(times) >= min(2, len(samples)):
            states.append(State(median(sample.least_line for _, sample in alike), dict(times)))
    return states
