"""A cache of expensive results, invalidated when their inputs change."""

from collections.abc import Callable, Hashable
from typing import Any, cast


class ResultCache:
    """Stores one result per key. Thread-safe: at worst, two threads compute the same result."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[tuple[Any, ...], Any]] = {}

    def get_or_compute[Value](
        self, key: Hashable, inputs: tuple[Any, ...], compute: Callable[[], Value]
    ) -> Value:
        entry = self._entries.get(key)
        if entry is None or entry[0] != inputs:
            entry = self._entries[key] = inputs, compute()
        return cast(Value, entry[1])

    def get_latest(self, key: Hashable) -> tuple[tuple[Any, ...], Any]:
        """Return the last inputs and result for `key`, which allow an incremental update."""
        return self._entries.get(key, ((), None))
