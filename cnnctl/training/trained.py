"""A checkpoint's weights on a device, with no need of the job's files or data."""

from __future__ import annotations

from collections.abc import Iterator

from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Samples
from cnnctl.job import Job
from cnnctl.training.blueprint import backend_for, plan_programs, precision_for
from cnnctl.training.checkpoint import Arrays, Record
from cnnctl.training.inference import Inference, Predictor
from cnnctl.training.tasks import Outputs

MAX_ROWS = 64


class Trained:
    """Compiles for a batch size when it is first needed. Sizes are powers of two, so they are few."""

    def __init__(self, job: Job, record: Record, weights: Arrays) -> None:
        self._job, self._record, self._weights = job, record, weights
        self._backend = backend_for(job)
        self._precision = precision_for(job, self._backend, record.preprocessing.size)
        self._predictors: dict[int, Predictor] = {}

    def outputs(self, samples: Samples) -> Iterator[Outputs]:
        # Samples so large that training took few at a time get no more here.
        limits = (self._job.train.micro_batch, self._job.train.batch_size, MAX_ROWS)
        rows = min(1 << (len(samples) - 1).bit_length(), *(n for n in limits if isinstance(n, int)))
        if rows not in self._predictors:
            self._predictors[rows] = self._compile(rows)
        return self._predictors[rows].outputs(samples)

    def _compile(self, rows: int) -> Predictor:
        job, record, backend = self._job, self._record, self._backend
        inference = Inference(job, len(record.classes), record.preprocessing, rows, backend, self._precision)
        (plan,) = plan_programs([inference.program], job, backend)
        runtime = Runtime(backend, [plan])
        runtime.write(inference.weights, inference.segments.pack(self._weights, inference.weights.dtype))
        return Predictor(inference, plan, runtime)
