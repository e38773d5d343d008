"""Loads data and first weights once for all trials that use them, and gives all trials the same splits."""

from __future__ import annotations

from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from cnnctl.data import Data, SplitRow
from cnnctl.data.cross_validation import draw_folds
from cnnctl.data.split import Side, SplitRecord, TrainedOn
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.layers import walk_layers
from cnnctl.sweeps.recent import RecentItems
from cnnctl.sweeps.space import SearchSpace, find_scored_mask_size
from cnnctl.training.preparation import load_job_data
from cnnctl.training.pretrained import get_expected_input, read_pretrained
from cnnctl.training.splits import read_trained_on
from cnnctl.training.storage.checkpoint import Weights
from cnnctl.training.storage.files import write_output
from cnnctl.training.storage.tables import encode_csv
from cnnctl.training.watcher import Watcher

KEPT_VARIANTS = 4  # The weights, the data and the compiled steps of this many different jobs stay loaded.


class TrialData:
    """Its constructor reads all first weights that the space names, and the data of its reference job."""

    def __init__(self, space: SearchSpace, watcher: Watcher) -> None:
        self._watcher, job = watcher, space.reference
        self._weights = RecentItems[Weights | None](KEPT_VARIANTS)
        self._loaded = RecentItems[Data](KEPT_VARIANTS * (space.spec.folds or 1))
        # A sample that has trained the first weights of any trial validates none.
        self._seen = reduce(_join, map(self._read_trained_on, space.examples))
        self.reference = (
            load_job_data(job, self.read_weights(job), watcher, split=self._seen)
            if self._seen
            else self._load(job)
        )
        folds = space.spec.folds
        self._folds = draw_folds(self.reference, folds, job.data.split_seed) if folds else []

    def read_weights(self, job: Job) -> Weights | None:
        if job.model.weights is None:
            return None
        names = tuple(layer.name for layer in walk_layers(job.model.resolved_layers))
        key = (job.model.weights, job.model.zoo, names)
        return self._weights.get_or_make(key, lambda: read_pretrained(job, self._watcher))

    def load_holdout(self, job: Job, split_file: Path) -> tuple[Job, Data]:
        """Return the data with the sweep's validation samples, and a job that `train` would give them too.

        Another image size can find other near-copies, and so draw another split. Such a job is told to
        follow the sweep's split, which is written to `split_file`.
        """
        data = self._load(job)
        self._require_same_mask_size(job, data)
        own, common = _flag_validation(data), _flag_validation(self.reference)
        if not isinstance(job.data.val, float) or np.array_equal(own, common):
            return job, data
        if not split_file.exists():
            write_output(split_file, encode_csv(SplitRow._fields, self.reference.split or ()))
        job = _change_data(job, split=split_file.resolve())
        return job, self._load(job)

    def load_fold(self, job: Job, fold: int) -> tuple[Job, Data]:
        """Return the job and the data of one fold. Its statistics and encoders come from its own training."""
        job = _change_data(job, val=1 / len(self._folds), test=None, split=None)
        data = self._load(job, fold)
        self._require_same_mask_size(job, data)
        return job, data

    def _require_same_mask_size(self, job: Job, data: Data) -> None:
        """Fail a trial whose weights choose another input size, as its masks would be scored at that size."""
        own, common = (find_scored_mask_size(job, each.preprocessing.size) for each in (data, self.reference))
        if own != common:
            raise InputError("its masks would be scored at another size than the others'. Set data.size.")

    def _load(self, job: Job, fold: int | None = None) -> Data:
        weights = self.read_weights(job)
        key = (
            job.data.model_dump_json(exclude={"augment"}),
            repr((job.targets, get_expected_input(weights))),
            job.model.weights if self._seen else None,
            fold,
        )
        split: SplitRecord | TrainedOn | None = None
        if fold is not None:
            split = SplitRecord(self._folds[fold], self._seen)
        elif self._seen and not isinstance(job.data.val, float):  # All trials leave out the same samples.
            split = self._seen
        data = self._loaded.get_or_make(key, lambda: load_job_data(job, weights, self._watcher, split=split))
        if fold is not None and data.origins and data.origins.sides is not self._folds[fold]:
            raise InputError("these settings read another number of samples, so the folds do not apply.")
        for augmentation in job.data.augment:
            augmentation.check(data.signature)
        return data

    def _read_trained_on(self, job: Job) -> TrainedOn:
        weights = self.read_weights(job)
        return read_trained_on(weights, job.model.weights) if weights else TrainedOn()


def _join(first: TrainedOn, second: TrainedOn) -> TrainedOn:
    return TrainedOn(np.union1d(first.keys, second.keys), first.names | second.names)


def _flag_validation(data: Data) -> Any:
    return data.origins and data.origins.sides == Side.val


def _change_data(job: Job, **changes: Any) -> Job:
    return job.model_copy(update={"data": job.data.model_copy(update=changes)})
