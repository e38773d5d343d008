"""Writes the text of a starter job, from the best recipe that fits a budget of time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cnnctl.api.starter.duration import DeviceSpeed, estimate_duration
from cnnctl.api.starter.recipes import Recipe, choose_default_budget, list_recipes
from cnnctl.data import Survey
from cnnctl.job import parse_job

IMBALANCE_RATIO = 3  # Classes get weights when the largest has this many times the samples of the smallest.
EXTRA_EPOCHS = 2  # If the user's own budget has room, a recipe gets up to this many times its usual epochs.


class Draft(NamedTuple):
    text: str
    seconds: float  # Training is expected to take this long.


def draft_job(
    found: Survey,
    sources: Sequence[str],
    speed: DeviceSpeed,
    scratch: bool = False,
    time: float | None = None,
) -> Draft:
    """Return the first recipe's job that has time for enough epochs, or else that of the quickest recipe.

    `sources` are the first lines of the `data` section, and `time` is the user's budget in seconds.
    """
    render = functools.partial(_render_job, found, sources)
    for recipe in list_recipes(found, scratch):
        duration = estimate_duration(parse_job(render(recipe)), found, speed)
        affordable = duration.count_epochs(time or choose_default_budget(found))
        if affordable >= recipe.least_epochs:
            break
    wanted = recipe.epochs * (EXTRA_EPOCHS if time else 1)
    epochs = max(min(affordable, wanted), recipe.least_epochs)
    return Draft(render(replace(recipe, epochs=epochs), time), duration.count_seconds(epochs))


def _render_job(found: Survey, sources: Sequence[str], recipe: Recipe, time: float | None = None) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cnnctl.api.starter"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["count"] = "{:,}".format
    template = environment.get_template(f"{recipe.template}.yaml.j2")
    return template.render(
        found=found, sources=sources, recipe=recipe, time=time, is_imbalanced=_is_imbalanced(found)
    )


def _is_imbalanced(found: Survey) -> bool:
    counts = [count for count in found.counts.values() if count]
    return bool(counts) and max(counts) >= IMBALANCE_RATIO * min(counts)
