"""Prints the results of `tune` and `inspect` as tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cnnctl.api.inspection import MEASURES, FeatureMap
from cnnctl.api.tuning import CandidateTable, Tuning
from cnnctl.cli.text import say, say_table
from cnnctl.cli.views import describe_job
from cnnctl.graph.ops import Geometry
from cnnctl.layers.base import format_shape
from cnnctl.units import format_bytes


def show_tuning(tuning: Tuning, every_candidate: bool) -> None:
    say(describe_job(tuning.summary) + "\n")
    rows = [_summarise_table(table) for table in tuning.tables]
    say_table(["layers", "pass", "algorithm"], ["ms", "untuned ms", "candidates"], rows)
    if not every_candidate:
        say("\nTo see the time of every candidate, add --all.")
        return
    for table in tuning.tables:
        say(f"\n{', '.join(table.layers)}: {table.kind}, {_format_geometry(table.geometry)}")
        rows = [_format_candidate(row) for row in table.rows]
        say_table([" ", "algorithm", "fused", "status", "deterministic", "math"], ["ms", "workspace"], rows)
    say("\n* marks the chosen algorithm. The default stays unless another one is clearly faster.")


def _summarise_table(table: CandidateTable) -> list[str]:
    first, *others = table.layers
    chosen = next(row for row in table.rows if row["chosen"])
    timed = sum(row["status"] == "success" for row in table.rows)
    layers = f"{first} and {len(others)} more" if others else first
    times = [_format_time(chosen["time_ms"]), _format_time(table.untuned_ms)]
    return [layers, table.kind, chosen["algo"], *times, str(timed)]


def _format_time(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds:,.3f}"


def format_step_times(tuning: Tuning) -> str:
    before, after = tuning.step_ms_before, tuning.step_ms_after
    return f"One step: {before:,.3f} ms before tuning, {after:,.3f} ms after ({before / after:.2f}x)"


def _format_geometry(g: Geometry) -> str:
    extras = {"stride": max(g.stride), "dilation": max(g.dilation), "groups": g.groups}
    named = "".join(f", {name} {value}" for name, value in extras.items() if value > 1)
    return (
        f"{format_shape(g.input_shape)} to {g.out_channels} channels, kernel {format_shape(g.kernel)}{named}"
    )


def _format_candidate(row: dict[str, Any]) -> list[str]:
    return [
        "*" if row["chosen"] else "",
        " ".join([row["algo"], *(f"{knob}={value}" for knob, value in row["knobs"].items())]),
        " ".join(row["fusion"]) or "-",
        ": ".join(filter(None, [row["status"], row["reason"]])),
        "yes" if row["determinism"] == "deterministic" else "no",
        row["math_type"],
        _format_time(row["time_ms"]),
        "-" if row["memory"] is None else format_bytes(row["memory"]),
    ]


def show_maps(maps: Sequence[FeatureMap]) -> None:
    rows = []
    for feature_map in maps:
        statistics = feature_map.statistics
        measures = ["-" if statistics[name] is None else f"{statistics[name]:.3g}" for name in MEASURES]
        counts = [f"{statistics[name]:,}" for name in ("silent_channels", "not_finite")]
        shape, zeros = format_shape(statistics["shape"]), f"{statistics['zeros']:.0%}"
        rows.append([feature_map.layer, feature_map.type, shape, *measures, zeros, *counts])
    say_table(["layer", "type"], ["output", *MEASURES, "zeros", "silent channels", "not finite"], rows)
