"""Runs the frozen first part of a network once for each sample, and keeps its outputs, the features.

To the step, the features are further arrays of the data set. It gathers them in place of the frozen layers'
outputs, and those layers become dead code.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from cnnctl.backends.host import HostBackend
from cnnctl.compiler.program import Plan, UnfusedProgram
from cnnctl.compiler.runtime import Runtime, to_numpy_dtype
from cnnctl.data import Data, Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import eliminate_dead_code
from cnnctl.training.step.inference import Features, Inference, Predictor


def allocate_features(outputs: Mapping[str, Tensor], samples: int) -> dict[str, Array]:
    """Make an array with a row for each sample. The system provides its memory only when it is written."""
    return {name: np.zeros((samples, *x.shape[1:]), to_numpy_dtype(x.dtype)) for name, x in outputs.items()}


class FeatureCache:
    """The features of a job's data, in the host's memory, and the program that computes them.

    It outlives any one trainer, so scoring the best checkpoint does not compute them again.
    """

    def __init__(self, forward: Inference, data: Data, train: Mapping[str, Array]) -> None:
        """`forward` is the whole network, and `train` has an array for each layer whose output is kept."""
        self.forward, self.data, self.train = forward, data, train
        self.outputs = {layer.name: layer.output for layer in forward.layers if layer.name in train}
        self.program = UnfusedProgram(forward.program.ops, [x.root for x in self.outputs.values()])
        self.ops = eliminate_dead_code(self.program.ops, self.program.outputs)  # These compute the features.
        self.validation: list[Features] = []  # These are the first batches of the validation data.

        # A sample is always computed in the same batch, so its bits do not depend on when it is needed.
        self.batch_of_sample = np.zeros(len(data.train.x), np.int32)
        self.batch_of_sample[data.train.rows] = np.arange(len(data.train)) // forward.rows
        self.is_missing = np.ones(self.batch_of_sample.max() + 1, bool)
        self._digest = b""

    @property
    def nbytes(self) -> int:
        sample_bytes = sum(array[0].nbytes for array in self.train.values())
        return sample_bytes * (len(self.data.train) + len(self.data.val or ()))

    def copy_from(self, other: FeatureCache) -> None:
        """Take the features of another run, which has the same data, frozen layers and algorithms."""
        rows = self.data.train.rows
        for own, theirs in zip(self.train.values(), other.train.values(), strict=True):
            own[rows] = theirs[rows]
        self.is_missing[:] = other.is_missing
        self.validation, self._digest = list(other.validation), other._digest

    def check_weights(self, runtime: Runtime) -> None:
        """Forget all features if the frozen weights on this device are not those that they came from."""
        weights = dict.fromkeys(x for op in self.ops for x in op.reads if x.root is self.forward.weights)
        digest = hashlib.sha256()
        for tensor in weights:
            digest.update(runtime.read(tensor).data)
        if digest.digest() != self._digest:
            self._digest, self.validation = digest.digest(), []
            self.is_missing[:] = True


class FeatureExtractor:
    """Fills a `FeatureCache` on a device."""

    def __init__(
        self, cache: FeatureCache, plan: Plan, runtime: Runtime, constants: Mapping[Tensor, Array]
    ) -> None:
        self._cache, self._runtime = cache, runtime
        self._predictor = Predictor(cache.forward, plan, runtime)
        # The device has its own copy of these arrays, unless it reads the host's memory or they are streamed.
        arrays = [id(array) for array in cache.train.values()]
        self._copies = {tensor: array for tensor, array in constants.items() if id(array) in arrays}
        if isinstance(runtime.backend, HostBackend):
            self._copies = {}
        self._is_missing_on_device = np.ones_like(cache.is_missing)

    def check_weights(self) -> None:
        """Call this whenever the weights have been set."""
        self._cache.check_weights(self._runtime)
        self._is_missing_on_device |= self._cache.is_missing

    def fill(self, samples: Indices) -> Iterator[tuple[int, int]]:
        """Compute what these training samples lack. After each batch, yield the batches done and in all."""
        if not self._is_missing_on_device.any():
            return
        cache, size = self._cache, self._cache.forward.rows
        batches = np.unique(cache.batch_of_sample[samples])
        batches = batches[self._is_missing_on_device[batches]]
        for done, batch in enumerate(batches, 1):
            rows = cache.data.train.rows[batch * size : (batch + 1) * size]
            if cache.is_missing[batch]:
                (features,) = self._extract(replace(cache.data.train, rows=rows))
                for name, values in features.items():
                    cache.train[name][rows] = values
                cache.is_missing[batch] = False
            self._upload(rows)
            self._is_missing_on_device[batch] = False
            yield done, len(batches)

    def iterate(self, samples: Samples) -> Iterator[Features]:
        """Yield the features of these samples batch by batch. Those of the validation data are kept."""
        if samples is not self._cache.data.val:
            yield from self._extract(samples)
            return
        kept = self._cache.validation
        yield from kept
        for features in self._extract(
            replace(samples, rows=samples.rows[len(kept) * self._cache.forward.rows :])
        ):
            kept.append(features)
            yield features

    def _extract(self, samples: Samples) -> Iterator[Features]:
        for stored in self._predictor.run_batches(samples):
            count = len(next(iter(stored)))
            yield {name: self._runtime.read(x)[:count] for name, x in self._cache.outputs.items()}

    def _upload(self, rows: Indices) -> None:
        for tensor, array in self._copies.items():
            for row in rows.tolist():
                self._runtime.write(tensor.view(array.shape[1:], row * array[0].size), array[row])
