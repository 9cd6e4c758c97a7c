"""Timing and table output for the benchmarks."""

import subprocess
import time
from collections.abc import Callable, Iterable, Sequence

MIN_TOTAL_SECONDS, MIN_RUN_COUNT = 1.0, 3


def measure_best_time(function: Callable[[], object]) -> float:
    """Return the minimum time of several calls of `function`, after a warm-up call."""
    function()
    times: list[float] = []
    while len(times) < MIN_RUN_COUNT or sum(times) < MIN_TOTAL_SECONDS:
        times.append(measure_time(function))
    return min(times)


def measure_time(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def make_command(*arguments: object, env: dict[str, str] | None = None) -> Callable[[], object]:
    return lambda: subprocess.run([*map(str, arguments)], check=True, capture_output=True, env=env)


def format_duration(elapsed: float) -> str:
    for limit, factor, unit in ((1e-3, 1e6, "µs"), (1, 1e3, "ms")):
        if elapsed < limit:
            return f"{elapsed * factor:.3g} {unit}"
    return f"{elapsed:.3g} s"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
