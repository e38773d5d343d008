"""Prints the result of `audit`."""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.api.audits import Audit
from cnnctl.cli.text import format_count, say, say_table

SHOWN = 5  # This many of each kind of finding are printed.


def show_audit(audit: Audit) -> None:
    labels, duplicates, outliers = audit.labels[:SHOWN], audit.duplicates[:SHOWN], audit.outliers[:SHOWN]
    counted = [format_count(len(audit.labels), "doubtful label") + "."] if audit.are_labels_checked else []
    _show_table(
        " ".join([*counted, *audit.notes]),
        ["image", "label", "suggested"],
        [[each.path, each.label, each.suggested] for each in labels],
    )
    _show_table(
        format_count(len(audit.duplicates), "set") + " of near-duplicates.",
        ["image", "resembles", "copies"],
        [[copies[0].path, copies[1].path, f"{len(copies):,}"] for copies in duplicates],
    )
    _show_table(
        format_count(len(audit.outliers), "outlier") + ".",
        ["image", "label"],
        [[each.path, each.label] for each in outliers],
    )
    say("")


def _show_table(headline: str, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    say(f"\n{headline}")
    if rows:
        say_table(titles, [], rows)
