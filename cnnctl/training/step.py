"""The training step as a Program: batch assembly, network, loss, gradients and update."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import Backend
from cnnctl.compiler.fusion import fuse
from cnnctl.compiler.gradients import gradients
from cnnctl.compiler.plan import Program
from cnnctl.data import Data, assemble
from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.maths import where
from cnnctl.graph.ops import Op
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import build_network
from cnnctl.training.feed import Batching, Feed
from cnnctl.training.parameters import tensors_by_name
from cnnctl.training.update import State, record_update


class Step:
    """A description only: nothing here is allocated or compiled."""

    def __init__(self, job: Job, data: Data, backend: Backend, precision: Precision) -> None:
        self.feed = Feed(Batching.of(job.train, len(data.train)), precision)
        self.constants: dict[Tensor, NDArray[Any]] = {}  # the data set, and what follows from it
        self._precision = precision

        graph = Graph(precision)
        target = self._forward(graph, job, data)
        loss_sum, shares = self._loss(graph, job, data, target)
        self.state = State(job, self.network, precision.real)
        found = self._backward(graph, loss_sum)
        keep = [loss_sum, *found.values(), *([shares] if shares else [])]
        passes = fuse(graph.ops, keep, backend.fuses_convolutions)

        self.gradients = self.state.trained.buffer("gradients", precision.real)
        self.state.trained.move(found, self.gradients)
        self.state.whole.move(tensors_by_name(self.network), self.state.values)
        self.program = self._program(job, passes, loss_sum, shares)

    def _constant(self, name: str, values: NDArray[Any], dtype: DType) -> Tensor:
        tensor = Tensor(values.shape, dtype, name, persistent=True)
        self.constants[tensor] = values
        return tensor

    def _forward(self, graph: Graph, job: Job, data: Data) -> Tensor:
        """Builds the network, and returns its target."""
        batch, rows, classes = self.feed.batch, self.feed.batching.rows, len(data.classes)
        images = self._constant("images", data.train.x, DType[data.preprocessing.dtype])
        stored = (images, self._constant("labels", data.train.y, DType.int32), self.feed.sample_of_row)
        x, target = assemble(graph, batch, *stored, rows, data.preprocessing, job.data.augment, classes)
        self.network = build_network(graph, batch, job.model.resolved_layers, x, classes, training=True)
        job.loss.check(self.network.output, classes)
        assert target is not None
        return target

    def _loss(self, graph: Graph, job: Job, data: Data, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sum of the valid rows' losses and, if classes have weights, that of their shares."""
        counts = np.bincount(data.train.y[data.train.rows], minlength=len(data.classes))
        values = job.loss.class_weights(data.classes, counts)
        weights = None if values is None else self._constant("class_weights", values, graph.precision.real)

        def total(each: Tensor) -> Tensor:
            return graph.reduce(
                "sum", each.shape, lambda n: where(self.feed.batch.counts(n), each.at(n), 0), ()
            )

        with graph.within("loss"):
            loss_sum = total(job.loss.per_sample(graph, self.network.output, target, weights))
            return loss_sum, total(job.loss.shares(graph, target, weights)) if weights else None

    def _backward(self, graph: Graph, loss_sum: Tensor) -> dict[str, Tensor]:
        """Each trained parameter's gradient of the whole batch's mean loss."""
        trained = self.state.trained.parameters
        if not trained:
            raise InputError("the model has nothing to train. Give it a layer whose lr_mult is above 0.")
        with graph.within("loss"):
            mean = graph.map(lambda total: total / self.feed.count.to(total.dtype), loss_sum)
            found = gradients(graph, mean, [parameter.tensor for parameter in trained])
        return {parameter.name: found[parameter.tensor] for parameter in trained}

    def _program(self, job: Job, passes: list[Op], loss_sum: Tensor, shares: Tensor | None) -> Program:
        """What surrounds the passes works on flat buffers and counters, and has nothing to fuse."""
        body, finish, slices = Graph(self._precision), Graph(self._precision), self.feed.batching.slices
        with body.within("input"):
            self.feed.start_slice(body)
        body.ops += passes
        with body.within("update"), finish.within("update"):
            total = self._accumulate(body) if slices > 1 else self.gradients
            self.feed.end_slice(
                body, loss_sum.at(), (shares or self.feed.batch.valid).at().to(loss_sum.dtype)
            )
            record_update(finish, job, self.feed, self.state, total)
            self.feed.end_step(finish)
        return Program(body.ops, finish.ops, slices)

    def _accumulate(self, graph: Graph) -> Tensor:
        """A short batch leaves some slices with no valid row, and their gradient need not be finite."""
        total = self.state.trained.buffer("gradient_sum", self._precision.real)
        own = where(self.feed.batch.valid.at() > 0, self.gradients.over(total.shape), 0)
        graph.assign({total: self.feed.earlier(total.over(total.shape)) + own})
        return total
