"""Assigns each sample of data.train to a side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.sources import Source
from cnnctl.data.spec import DataSpec
from cnnctl.data.split.components import link_samples
from cnnctl.data.split.groups import read_groups
from cnnctl.data.split.pairs import draw_by_images
from cnnctl.data.split.record import Side, SplitRecord, TrainedOn
from cnnctl.data.split.relations import Relations
from cnnctl.data.split.split_file import read_sides
from cnnctl.data.split.stratified import draw_validation, find_oversized
from cnnctl.errors import InputError
from cnnctl.tasks import Task

USUAL_FRACTION = 0.1  # If no fraction is drawn, this one limits the size of the sets of near-copies.


class NearCopy(NamedTuple):
    """A held-out sample of the user's own split that closely resembles a training sample."""

    split: str
    sample: str
    training_sample: str


@dataclass(frozen=True, eq=False)
class Split:
    sides: Array  # a `Side` for each readable sample of data.train
    groups: Array  # the number of each sample's data.group
    other_sides: Array | None = None  # see `SplitRecord`
    notes: list[str] = field(default_factory=list)  # for the user
    near_copies: list[NearCopy] = field(default_factory=list)


def split_samples(
    sources: Mapping[str, Source],
    given: Mapping[str, Samples],
    spec: DataSpec,
    tasks: Mapping[str, Task],
    seen: TrainedOn,
) -> Split:
    """Split `given["train"]`. `given` also holds any other splits of the job, and `sources` their origins.

    `seen` is what the first weights were trained on.
    """
    splitter = _Splitter(sources, given, spec, tasks, seen)
    if spec.split:
        splitter.follow(read_sides(spec.split, given["train"]), spec.split)
    else:
        splitter.keep_own_split()
    splitter.leave_out_seen()
    splitter.leave_out_copies()
    if isinstance(spec.val, float) and Side.val not in splitter.sides:
        splitter.draw(spec.val)
    sides, others = np.split(splitter.sides, [len(given["train"])])
    other_sides = others if Side.unused in others else None
    return Split(sides, splitter.groups, other_sides, splitter.notes, splitter.find_near_copies())


def restore_split(
    source: Source, samples: Samples, spec: DataSpec, tasks: Mapping[str, Task], record: SplitRecord
) -> Split:
    """Give a run the sides that it stored. The data's fingerprint then shows whether they still apply.

    A checkpoint of format 1 need not store them. Its split is then the plain draw, which links only groups
    and identical samples.
    """
    groups = _number_groups(source, samples, spec)
    if record.sides is not None and len(record.sides) == len(samples):
        return Split(record.sides, groups, record.other_sides)
    sides = np.full(len(samples), Side.train, np.uint8)
    if isinstance(spec.val, float):
        linked = link_samples(groups, samples.digests[samples.rows])
        sides[draw_validation(choose_strata(samples, tasks), linked, spec.val, spec.split_seed)] = Side.val
    return Split(sides, groups)


class _Splitter:
    """Decides on which side of the split each sample goes.

    Its arrays hold the samples of data.train, and after them those of any other source.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        given: Mapping[str, Samples],
        spec: DataSpec,
        tasks: Mapping[str, Task],
        seen: TrainedOn,
    ) -> None:
        self._sources, self._given, self._spec = sources, given, spec
        self._source, self._train = sources["train"], given["train"]
        self.sides = np.concatenate([np.full(len(given[name]), Side[name], np.uint8) for name in given])
        self.notes: list[str] = []
        self._classes = np.concatenate([choose_strata(samples, tasks) for samples in given.values()])
        self.groups = _number_groups(self._source, self._train, spec)
        self._seen = np.concatenate([seen.flag(samples) for samples in given.values()])
        self._is_seen_by_name = bool(seen.names)
        fraction = spec.val if isinstance(spec.val, float) else USUAL_FRACTION
        self._relations = Relations([*given.values()], self._classes, fraction)

    def keep_own_split(self) -> None:
        """Follow the folders or the column in which data.train has its own split."""
        if (names := self._source.splits) is not None:
            own = np.array([Side[name] for name in names], np.uint8)[self._train.rows]
            self.follow(own, self._source.origin)

    def follow(self, own: Array, origin: str | Path) -> None:
        """Give the samples of data.train these sides, which the user has chosen in `origin`."""
        counts = ", ".join(f"{(own == side).sum():,} {side.name}" for side in Side if side in own)
        self.notes.append(f"{origin} has a split of its own, which is kept: {counts}.")
        is_held_out = np.isin(own, [Side.val, Side.test])
        if len(straddling := np.intersect1d(self.groups[own == Side.train], self.groups[is_held_out])):
            example = self._relations.name(int((self.groups == straddling[0]).argmax()))
            raise InputError(
                f"data.group: the group of {example} is on two sides of the split that {origin} "
                "has. Move its samples to one side."
            )
        for side, replaced in (
            (Side.val, not isinstance(self._spec.val, float)),
            (Side.test, self._spec.test),
        ):
            if replaced and side in own:
                own[own == side] = Side.unused
                self.notes.append(
                    f"Its {side.name} samples are not used, because the job sets data.{side.name}."
                )
        self.sides[: len(own)] = own

    def leave_out_seen(self) -> None:
        """Keep out of the user's validation and test data whatever has trained the first weights."""
        for side in (Side.val, Side.test):
            is_seen = self._seen & ~self._relations.by_chance & (self.sides == side)
            if not is_seen.any():
                continue
            samples = f"{is_seen.sum():,} {side.name} sample(s)"
            if self._is_seen_by_name:  # Other data may well have the same names, such as cat/1.jpg.
                self.notes.append(
                    f"Warning: {samples} have the names of samples that trained model.weights. If they are "
                    "the same, they flatter the scores. Hold out other data."
                )
                continue
            is_related = self._flag_relatives(is_seen) & (self.sides == side) & ~is_seen
            self.sides[is_seen | is_related] = Side.unused
            if is_seen[len(self._train) :].any() and side not in self.sides:
                raise InputError(
                    f"data.{side.name}: all its samples have already trained model.weights, so their scores "
                    "would mean nothing. Give other data."
                )
            related = f", and {is_related.sum():,} that are related to them" if is_related.any() else ""
            self.notes.append(f"Left out {samples} that have already trained model.weights{related}.")

    def _flag_relatives(self, flags: Array) -> Array:
        """Flag the samples that share a group with a flagged one, or are near-copies of one."""
        images, related = self._relations.near_copies, []
        ends = np.cumsum([len(samples) for samples in self._given.values()])
        for (name, samples), own in zip(self._given.items(), np.split(flags, ends)):
            groups = _number_groups(self._sources[name], samples, self._spec)  # No group spans two sources.
            related.append(np.isin(groups, groups[own]))
        return np.asarray(np.concatenate(related) | np.isin(images, images[flags]).any(axis=1))

    def leave_out_copies(self) -> None:
        """Keep out of training whatever is also in the user's validation or test data."""
        (copies,) = np.nonzero(self._find_related(self._relations.copies, Side.train, Side.val, Side.test))
        if not len(copies):
            return
        self.sides[copies] = Side.unused
        if Side.train not in self.sides:
            raise InputError(
                f"{self._source.origin}: every training sample is also in the validation or test data, so "
                "their scores would mean nothing. Give other data, or make data.val a fraction."
            )
        self.notes.append(
            f"Left {len(copies):,} sample(s) out of training because the validation or test data holds them "
            f"too, such as {self._relations.name(copies[0])}."
        )

    def draw(self, fraction: float) -> None:
        (pool,) = np.nonzero(self.sides == Side.train)
        classes, images, seed = self._classes[pool], self._relations.near_copies[pool], self._spec.split_seed
        must_train = self._seen[pool]
        if must_train.mean() > 1 - fraction / 2:
            # In another table of the same categories, nearly every row resembles one that has trained.
            must_train = must_train & ~self._relations.by_chance[pool]

        copies = self._relations.copies[pool]
        groups, exact = link_samples(self.groups[pool], images), link_samples(self.groups[pool], copies)
        if images.shape[1] > 1 and find_oversized(classes, link_samples(images), fraction).any():
            self.sides[pool[draw_by_images(images, fraction, seed, must_train)]] = Side.val
            self._leave_out_straddling()
        else:
            self.sides[pool[draw_validation(classes, groups, fraction, seed, must_train, exact)]] = Side.val
        if Side.val not in self.sides or Side.train not in self.sides:
            raise self._explain_empty_draw(must_train)

        if must_train.any():
            self.notes.append(
                f"{must_train.sum():,} sample(s) have already trained model.weights, so they do not validate."
            )
        if near := np.isin(images, images[images != copies]).any(axis=1).sum():
            self.notes.append(f"{near:,} images have near-copies. Each set stays on one side of the split.")

    def _leave_out_straddling(self) -> None:
        related = self._find_related(self._relations.near_copies, Side.train, Side.val)
        own = self.sides[: len(self._train)]
        related[: len(own)] |= (own == Side.train) & np.isin(self.groups, self.groups[own == Side.val])
        self.sides[related] = Side.unused
        self.notes.append(
            f"The samples share their images, so images were held out. {related.sum():,} sample(s) that have "
            "an image on each side are not used."
        )

    def _explain_empty_draw(self, must_train: Array) -> InputError:
        if must_train.any():
            problem = "the samples have already trained model.weights, so none of them can validate"
        else:
            kind = "groups" if self._spec.group else "different samples"
            problem = f"there are too few {kind} to hold any out and still train on every class"
        return InputError(f"{self._source.origin}: {problem}. Add data, or set data.val to none.")

    def find_near_copies(self) -> list[NearCopy]:
        """Pair each held-out sample that has a near-copy in training with one such copy."""
        if (self.sides == Side.train).all():
            return []
        labels, name = self._relations.near_copies, self._relations.name
        trainers = np.full(labels.size, -1)  # for each label, a training sample that has it
        (training,) = np.nonzero(self.sides == Side.train)
        trainers[labels[training]] = training[:, None]
        partners = trainers[labels].max(axis=1)
        (held,) = np.nonzero((partners >= 0) & np.isin(self.sides, [Side.val, Side.test]))
        return [NearCopy(Side(self.sides[at]).name, name(at), name(partners[at])) for at in held.tolist()]

    def _find_related(self, labels: Array, side: Side, *others: Side) -> Array:
        """Flag the samples of `side` that share a label with a sample of the other sides."""
        return np.asarray(
            (self.sides == side) & np.isin(labels, labels[np.isin(self.sides, others)]).any(axis=1)
        )


def choose_strata(samples: Samples, tasks: Mapping[str, Task]) -> Indices:
    """Return each sample's stratum. Of several outputs, the one with the most strata decides."""
    return max(
        (task.choose_strata(samples.targets[name])[samples.rows] for name, task in tasks.items()), key=np.max
    )


def _number_groups(source: Source, samples: Samples, spec: DataSpec) -> Array:
    """Without a data.group, each sample is a group of its own."""
    if not spec.group:
        return samples.rows
    return np.unique(read_groups(source, spec.group), return_inverse=True)[1][samples.rows]
