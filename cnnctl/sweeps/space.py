"""The settings that a sweep may try, and the job that each of them makes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.job.editing import is_dotted_key, set_key
from cnnctl.job.loader import JobDocument
from cnnctl.job.sweep import Range, SweepSpec, format_choice
from cnnctl.spec import Spec
from cnnctl.tasks import Segmentation

Settings = Mapping[str, Any]  # These are values of a job, by dotted key.
Params = Mapping[str, Any]  # These are settings as Optuna stores them, with each choice as JSON.
# These keys of a task decide what the right answers are.
TARGET_KEYS = {"type", "ignore", "soft_edges", "other_classes", "separators"}


class _SweepSection(Spec):
    sweep: SweepSpec


class SearchSpace:
    """Its constructor tries every choice and every bound, so that a mistake shows before any trial."""

    def __init__(self, document: JobDocument) -> None:
        self._document = document
        self.spec = _read_section(document)
        self._locations = document.settings["sweep"]["space"].locations if self.spec.space else {}
        for key in self.spec.space:
            if not is_dotted_key(key) or key.partition(".")[0] in ("sweep", "plugins"):
                raise self._make_error(key, "this is not a setting that can vary, such as optimizer.lr.")

        extremes = {key: _list_extremes(values) for key, values in self.spec.space.items()}
        self._first = {key: values[0] for key, values in extremes.items()}
        self.reference = self.make_job(self._first)  # It has each key's first choice or lowest value.
        self.examples = [self.reference]  # Between them, these jobs have every choice and every bound.
        for key, values in extremes.items():
            for value in values[1:]:
                self.examples.append(self.make_job(self._first | {key: value}))
                if problem := self.find_problem(self.examples[-1]):
                    raise self._make_error(key, problem)
        if problem := self.find_problem(self.reference):
            raise InputError(f"{document.source}: {problem}")
        self.distributions = {key: self._make_distribution(key) for key in self.spec.space}

    @property
    def trials(self) -> int:
        """The number of trials, which is no more than the number of different settings."""
        return int(min(self.spec.trials, math.prod(map(_count_values, self.distributions.values()))))

    def make_job(self, settings: Settings) -> Job:
        """Apply the settings as overrides would be. A section, such as `optimizer`, goes before its keys."""
        edited = self._document.settings.copy()
        del edited["sweep"]
        for key in sorted(settings, key=lambda key: key.count(".")):
            edited = set_key(edited, key, settings[key], self._locations[key])
        return replace(self._document, settings=edited).validate()

    def find_problem(self, job: Job) -> str | None:
        """Say why this job cannot be a trial, if it cannot."""
        if job.parallel.workers > 1:
            return (
                "each trial runs on one device. Remove parallel.workers, and start a sweep for each device "
                "with the same --out and with --resume."
            )
        if job.data.val == "none" and not self.spec.folds:
            return "trials need validation scores, and data.val is none. Remove that, or set sweep.folds."
        ours, theirs = self._describe_scoring(self.reference), self._describe_scoring(job)
        for what in ours:
            if ours[what] != theirs[what]:
                return f"this changes {what}, so the trials' scores could not be compared."
        if job.monitor.rpartition(".")[2] == "loss" and job.heads != self.reference.heads:
            return "this changes the loss, by which trials are compared. Set train.monitor to another metric."
        return None

    def decode(self, params: Params) -> dict[str, Any]:
        settings = {}
        for key, values in self.spec.space.items():
            choices = {} if isinstance(values, Range) else {format_choice(each): each for each in values}
            settings[key] = choices[params[key]] if choices else params[key]
        return settings

    def find_own_params(self) -> dict[str, Any]:
        """Return the values that the job itself gives to the keys, where they lie in the space."""
        forms: list[Any] = [self._document.settings]
        with contextlib.suppress(InputError):  # The space may be what completes the job.
            forms.insert(0, self.make_job({}).model_dump(mode="json", by_alias=True))  # It has the defaults.
        params = {}
        for form, (key, values) in itertools.product(forms, self.spec.space.items()):
            with contextlib.suppress(LookupError, TypeError, ValueError):  # It has no such key or value.
                own = reduce(_look_up, key.split("."), form)
                if not isinstance(values, Range):
                    params[key] = format_choice(values[values.index(own)])
                elif values.low <= own <= values.high:
                    params[key] = own
        return params

    def _describe_scoring(self, job: Job) -> dict[str, object]:
        """Return the settings that decide which samples are scored, and by what."""
        data = job.data
        has_own_validation = not isinstance(data.val, float) and not self.spec.folds
        source = None if has_own_validation else (data.train, data.layout, data.split, data.split_seed)
        targets = {name: (h.task.model_dump(include=TARGET_KEYS), h.label) for name, h in job.heads.items()}
        return {
            "the validation samples": (data.val, data.group, source),
            "the test samples": data.test,
            "the targets": (data.masks, targets),
            "the size at which masks are scored": find_scored_mask_size(job, data.size),
            "the metric": job.monitor,
        }

    def _make_distribution(self, key: str) -> BaseDistribution:
        values = self.spec.space[key]
        if not isinstance(values, Range):
            return CategoricalDistribution([format_choice(value) for value in values])
        if values.low.is_integer() and values.high.is_integer():
            try:
                self.make_job(self._first | {key: values.low + 0.5})
            except InputError:
                return IntDistribution(int(values.low), int(values.high), values.log)
        return FloatDistribution(values.low, values.high, values.log)

    def _make_error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self._locations[key]}: sweep.space.{key:.80}: {problem}")


def find_scored_mask_size(job: Job, size: tuple[int, int] | None) -> tuple[int, int] | str | None:
    """Masks are scored at the network's input `size`, where coarser ones lose their hardest pixels.

    Patches keep each mask's own size. A job without masks gives None.
    """
    if not any(isinstance(head.task, Segmentation) for head in job.heads.values()):
        return None
    return "their own" if job.data.resize == "patch" else size


def _read_section(document: JobDocument) -> SweepSpec:
    if document.settings.get("sweep") is not None:
        spec = document.validate_section("sweep", _SweepSection).sweep
        if spec.space or spec.folds:
            return spec
    document.validate()  # This reports a misspelt section.
    raise InputError(
        f"{document.source} has nothing to sweep. Give it a section such as `sweep: {{space: {{optimizer.lr: "
        "{low: 1e-4, high: 1e-1, log: true}}}`, or cross-validate it with sweep.folds=5."
    )


def _look_up(settings: Any, key: str) -> Any:
    return settings[int(key) if isinstance(settings, list) else key]


def _list_extremes(values: Range | tuple[Any, ...]) -> list[Any]:
    if isinstance(values, Range):
        return [int(bound) if bound.is_integer() else bound for bound in (values.low, values.high)]
    return list(values)


def _count_values(distribution: BaseDistribution) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    if isinstance(distribution, IntDistribution):
        return distribution.high - distribution.low + 1
    return math.inf
