"""Prints text, tables and JSON, and formats numbers for a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TextIO


def escape_controls(text: str) -> str:
    """Escape control characters, so that a file's or a class's name cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, stream: TextIO | None = None) -> None:
    print(escape_controls(text), file=stream, flush=True)


def say_json(value: object) -> None:
    """Print a list with one item on each line, which is shorter and faster than indenting its items."""
    if isinstance(value, list):
        print("[" + ",\n ".join(map(json.dumps, value)) + "]")
    else:
        print(json.dumps(value, indent=2))


def say_table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print the columns titled `left` aligned left, and then the others aligned right. No cell is cut off."""
    lines = []
    for row in ([*left, *right], *rows):
        lines.append([escape_controls(cell).replace("\n", "\\n") for cell in row])
    widths = [max(map(_measure_width, column)) for column in zip(*lines)]
    for line in lines:
        padded = []
        for column, (cell, width) in enumerate(zip(line, widths)):
            gap = " " * (width - _measure_width(cell))
            padded.append(cell + gap if column < len(left) else gap + cell)
        print("  ".join(padded).rstrip())


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def format_estimate(seconds: float) -> str:
    """Round a duration so that it does not look more exact than an estimate is."""
    if seconds < 90:
        return f"{max(1, round(seconds / 5)) * 5} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:.0f} hours"
