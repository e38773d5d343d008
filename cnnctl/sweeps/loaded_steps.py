"""Keeps compiled steps on their device, so that most trials neither plan nor compile anything."""

from __future__ import annotations

import gc
from collections.abc import Hashable

from cnnctl.backends.base import Backend
from cnnctl.job import Job
from cnnctl.sweeps.recent import RecentItems
from cnnctl.training.multi_epoch import MultiEpochRunner, create_multi_epoch_runner
from cnnctl.training.step.device import select_backend
from cnnctl.training.step.executor import Executor, LocalExecutor
from cnnctl.training.step.feature_cache import FeatureCache
from cnnctl.training.step.fingerprint import fingerprint_ops, fingerprint_step, list_runtime_scalars
from cnnctl.training.step.frozen_prefix import MAX_CACHE_BYTES
from cnnctl.training.step.planner import MemoryShortage, StepPlanner, StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.strategy import Strategy
from cnnctl.training.tuning import choose_algorithms
from cnnctl.training.watcher import Watcher

KEPT_SHARE = 0.25  # Steps that are not running may take this share of a device's free memory.


class LoadedStep(Strategy):
    """A compiled step with its memory. As a `Strategy`, it hands a run the executor that it already has."""

    def __init__(self, step: Step, plans: StepPlans) -> None:
        self.step, self.plans, self.executor = step, plans, LocalExecutor(step, plans)
        self.nbytes = plans.device_bytes + sum(tensor.nbytes for tensor in step.constants)
        self._scalars = list_runtime_scalars(step)
        self._multi_epoch_runner: MultiEpochRunner | None = None

    def adopt(self, step: Step) -> None:
        """Take over the job and the runtime scalars of a step that has the same fingerprint."""
        self.step.job = step.job
        for own, new in zip(self._scalars, list_runtime_scalars(step), strict=True):
            own.values = new.values
            self.executor.write(own, own.values)

    def create_executor(self, step: Step, plans: StepPlans) -> Executor:
        return self.executor

    def get_multi_epoch_runner(self) -> MultiEpochRunner | None:
        if self._multi_epoch_runner is None:
            self._multi_epoch_runner = create_multi_epoch_runner(self.step, self.executor)
        return self._multi_epoch_runner


class LoadedSteps:
    """The steps that were used most recently, and the cached features of their frozen layers."""

    def __init__(self, capacity: int, watcher: Watcher) -> None:
        self._watcher = watcher
        self._backends: dict[Hashable, Backend] = {}
        self._steps = RecentItems[LoadedStep](capacity)
        self._features = RecentItems[FeatureCache](capacity)

    def open_backend(self, job: Job) -> Backend:
        key = (job.device, job.threads)
        if key not in self._backends:
            self._backends[key] = select_backend(job)
        return self._backends[key]

    def load(self, step: Step) -> LoadedStep:
        """Return a compiled step that computes the same bits as this one would."""
        loaded = self._steps.get_or_make(fingerprint_step(step), lambda: self._compile(step))
        loaded.adopt(step)
        return loaded

    def clear(self) -> None:
        self._make_room(0)

    def _compile(self, step: Step) -> LoadedStep:
        backend = self.open_backend(step.job)
        self._make_room(KEPT_SHARE * (backend.free_bytes() + self._count_bytes()))
        try:
            plans = self._plan(step, backend)
        except MemoryShortage:
            self.clear()
            plans = self._plan(step, backend)
        self._share_features(step, plans)
        return LoadedStep(step, plans)

    def _plan(self, step: Step, backend: Backend) -> StepPlans:
        return choose_algorithms(StepPlanner(step, backend), {}, step.job.tune.budget, self._watcher)

    def _count_bytes(self) -> int:
        return sum(loaded.nbytes for loaded in self._steps.items.values())

    def _make_room(self, allowed: float) -> None:
        if self._count_bytes() > allowed:
            self._steps.shrink(lambda: self._count_bytes() > allowed)
            gc.collect()  # A step has reference cycles, which would hold on to its device memory.

    def _share_features(self, step: Step, plans: StepPlans) -> None:
        """Copy the features of an earlier step that computes them in exactly the same way."""
        if not (cache := step.feature_cache):
            return
        layers = {op.layer for op in cache.ops}
        choices = frozenset((site, choice) for site, choice in plans.choices.items() if site[0] in layers)
        weights, outputs = step.job.model.weights, tuple(cache.outputs)
        key = (step.data, plans.backend, weights, outputs, choices, fingerprint_ops(cache.ops))
        kept = self._features.items
        if earlier := kept.pop(key, None):
            cache.copy_from(earlier)
        self._features.shrink(lambda: sum(each.nbytes for each in kept.values()) > MAX_CACHE_BYTES)
        self._features.get_or_make(key, lambda: cache)
