"""The user-facing exception, and helpers that format its messages."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_MAX_NAMES_LISTED = 5  # images listed by name in one grouped error


class CellClassError(ValueError):
    """Invalid input. The message names the cause and the remedy."""


class MissingClassesError(CellClassError):
    """A data set whose images have no classes, for an operation that requires them."""


@contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Prefix any `CellClassError` raised in the context with `subject`, unless it already is."""
    try:
        yield
    except CellClassError as error:
        message = str(error)
        file_name = subject.rpartition("/")[2]
        if message.startswith((f"{subject} ", f"{subject}:")):
            raise
        if message.startswith((f"{file_name} ", f"{file_name}:")):
            raise type(error)(subject + message.removeprefix(file_name)) from error
        raise type(error)(f"{subject}: {message}") from error


def group_errors_by_cause(errors: Iterable[str]) -> list[str]:
    """Merge the messages in `errors` that differ only in their leading image name."""
    names_by_cause: dict[str, list[str]] = defaultdict(list)
    for error in errors:
        match = re.match(r"(.+?\.\w+(?: \(\d+\))?|.+?(?=: ))((?::| ).*)", error, re.DOTALL)
        names_by_cause[match[2] if match else error].append(match[1] if match else "")
    return [
        names[0] + cause
        if len(names) == 1
        else f"{format_truncated_list(names, _MAX_NAMES_LISTED)}: {cause.lstrip(': ')}"
        for cause, names in names_by_cause.items()
    ]


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names`, and append the count of the others."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
