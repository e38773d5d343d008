"""Runs a checkpoint's network on a device. It needs neither the job's files nor its data."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from cnnctl.compiler.program import UnfusedProgram
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Samples, Signature
from cnnctl.data.batches.inference import count_rows
from cnnctl.errors import InputError
from cnnctl.graph.builder import Precision
from cnnctl.job import Job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.step.device import keep_recorded_precision, select_backend, select_precision
from cnnctl.training.step.inference import Inference, Predictor
from cnnctl.training.step.planner import MemoryShortage, plan_inference
from cnnctl.training.storage.checkpoint import Arrays

MAX_IMAGES, MAX_TABLE_ROWS = 64, 1024  # A batch holds at most so many.
MAX_SCORES = 2**21  # This bounds the outputs of a batch of table rows, in case of very many classes.
_DEVICE_LOCK = threading.Lock()  # Threads that predict share buffers, scratch memory and the compiler.
MakeInference = Callable[[Job, Signature, int, Precision], Inference]  # The number is the batch's rows.


class TrainedNetwork:
    """Compiles each batch size when it is first needed. Batch sizes are powers of two, so there are few."""

    def __init__(
        self,
        job: Job,
        signature: Signature,
        weights: Arrays,
        platform: str = "",
        make_inference: MakeInference = Inference,
    ) -> None:
        """`platform` is the one that the checkpoint records, if its precision should be kept."""
        self._job = job
        self._make_inference = make_inference
        self._signature = signature
        self._weights = weights
        self._flat_weights: NDArray[Any] | None = None  # On the host, all batch sizes share this copy.
        self._backend = select_backend(job)
        size = signature.preprocessing.size
        recorded = keep_recorded_precision(job, self._backend, size, platform)
        self._precision = select_precision(recorded, self._backend, size)
        self._max_rows = _choose_max_rows(job, signature)
        self._predictors: dict[int, Predictor] = {}

    def forward(self, samples: Samples) -> Iterator[Batch]:
        """Yield the outputs batch by batch. Other threads may use the device between two batches."""
        pieces = count_rows(samples, self._signature)
        rows = min(1 << (pieces - 1).bit_length(), self._max_rows)
        with _DEVICE_LOCK:
            if rows not in self._predictors:
                self._predictors[rows] = self._compile(rows)
        batches = self._predictors[rows].predict(samples)
        while True:
            with _DEVICE_LOCK:
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def compute_feature_maps(self, samples: Samples, names: Collection[str]) -> dict[str, NDArray[Any]]:
        """Return these layers' outputs for the first sample. Fusion is told to keep them."""
        with _DEVICE_LOCK:
            inference = self._trace(1)
            outputs = {layer.name: layer.output for layer in inference.layers if layer.name in names}
            kept = [*outputs.values(), *inference.program.outputs]
            program = UnfusedProgram(inference.program.ops, kept)
            predictor, runtime = self._link(inference, program)
            next(predictor.predict(replace(samples, rows=samples.rows[:1])))
            return {name: runtime.read(x)[0].astype(self._precision.real.name) for name, x in outputs.items()}

    def _compile(self, rows: int) -> Predictor:
        """Halve the batch until it fits into memory."""
        inference = self._trace(rows)
        try:
            return self._link(inference, inference.program)[0]
        except MemoryShortage as shortage:
            if rows == 1:
                raise InputError(f"{shortage} That is for one sample at a time.") from None
        return self._compile(rows // 2)

    def _trace(self, rows: int) -> Inference:
        return self._make_inference(self._job, self._signature, rows, self._precision)

    def _link(self, inference: Inference, program: UnfusedProgram) -> tuple[Predictor, Runtime]:
        plan = plan_inference(program, self._job, self._backend, self._precision)
        if self._flat_weights is None:
            self._flat_weights = inference.layout.pack(self._weights, self._precision.real)
        runtime = Runtime(self._backend, [plan], {inference.weights: self._flat_weights})
        return Predictor(inference, plan, runtime), runtime


def _choose_max_rows(job: Job, signature: Signature) -> int:
    """If the images are so large that training took few at a time, prediction takes no more."""
    if signature.preprocessing.is_rows:
        return min(MAX_TABLE_ROWS, max(1, MAX_SCORES // sum(signature.widths.values())))
    limits = (job.train.micro_batch, job.train.batch_size, MAX_IMAGES)
    return min(limit for limit in limits if isinstance(limit, int))
