"""The forward pass alone, for validation and prediction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cnnctl.backends.base import Backend
from cnnctl.compiler.fusion import fuse
from cnnctl.compiler.plan import Plan, Program
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Preprocessing, Samples, assemble
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import build_network
from cnnctl.training.feed import new_batch
from cnnctl.training.parameters import all_segments, tensors_by_name
from cnnctl.training.tasks import Outputs


class Inference:
    """A description only. The host copies each batch in, so one program serves data of any length.

    It reads the flat buffer `weights`, if given, and writes nothing that training keeps. Otherwise its own
    must be written before it is linked.
    """

    def __init__(
        self,
        job: Job,
        classes: int,
        preprocessing: Preprocessing,
        rows: int,
        backend: Backend,
        precision: Precision,
        weights: Tensor | None = None,
    ) -> None:
        self.rows, self.batch = rows, new_batch()
        self.images = Tensor((rows, *preprocessing.shape), DType[preprocessing.dtype], "images", True)
        self.labels = Tensor((rows,), DType.int32, "labels", persistent=True)

        graph = Graph(precision)
        x, target = assemble(
            graph, self.batch, self.images, self.labels, lambda row: row, rows, preprocessing
        )
        assert target is not None
        network = build_network(graph, self.batch, job.model.resolved_layers, x, classes, training=False)
        with graph.within("loss"):
            self.values = graph.map(lambda value: value, network.output, dtype=precision.real)
            self.losses = job.loss.per_sample(graph, network.output, target)
        outputs = [self.values, self.losses]
        self.program = Program(fuse(graph.ops, outputs, backend.fuses_convolutions), outputs=outputs)

        self.unfused, self.layers = graph.ops, network.summary
        self.segments = all_segments(network)
        self.weights = weights or replace(self.segments.buffer("weights", precision.real), constant=True)
        self.segments.move(tensors_by_name(network), self.weights)


class Predictor:
    """An `Inference` on its device."""

    def __init__(self, inference: Inference, plan: Plan, runtime: Runtime) -> None:
        self._inference, self._runtime, self._executable = inference, runtime, runtime.link(plan)

    def outputs(self, samples: Samples) -> Iterator[Outputs]:
        """Batch by batch, in the samples' order."""
        inference, runtime = self._inference, self._runtime
        for start in range(0, len(samples), inference.rows):
            rows = samples.rows[start : start + inference.rows]
            count, targets = len(rows), samples.y[rows]
            runtime.write(inference.images.view((count, *inference.images.shape[1:])), samples.x[rows])
            runtime.write(inference.labels.view((count,)), targets)
            runtime.write(inference.batch.valid, count)
            self._executable.run()
            yield Outputs(
                runtime.read(inference.values)[:count], targets, runtime.read(inference.losses)[:count]
            )
