"""Builds the training step: batch assembly, the network, the loss, the backward pass and the update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import Backend, Executable
from cnnctl.compiler.autodiff import differentiate
from cnnctl.compiler.program import Plan, Program, UnfusedProgram
from cnnctl.compiler.runtime import Linker, Runtime
from cnnctl.data import Data, Fields, assemble, prepare_for_device
from cnnctl.data.batches.patches import PatchSampler
from cnnctl.errors import InputError
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.collectives import all_reduce
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import where
from cnnctl.graph.ops import Op
from cnnctl.graph.scalars import pack_runtime_scalars
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Loss, Network, build_network, walk_layers
from cnnctl.layers.norms import BatchNorm
from cnnctl.training.step.device import select_precision
from cnnctl.training.step.feature_cache import FeatureCache, allocate_features
from cnnctl.training.step.feed import Batching, Feed, divide_by_shares
from cnnctl.training.step.frozen_prefix import find_cacheable_outputs
from cnnctl.training.step.inference import Inference
from cnnctl.training.step.parameters import collect_tensors
from cnnctl.training.step.sharded_update import ShardedUpdate
from cnnctl.training.step.streaming import Stream, Streaming, plan_stream
from cnnctl.training.step.update import TrainingState, record_update


def find_full_batch_norm(job: Job) -> str | None:
    """Return the name of a trained batch norm, if the job has `batch_size: full`.

    Such a batch cannot be sliced, because the statistics would then be those of each slice.
    """
    if job.train.batch_size != "full":
        return None
    for layer in walk_layers(job.model.resolved_layers):
        if isinstance(layer, BatchNorm) and not layer.share:
            lr_mults = [layer.get_multipliers(role)[0] for role in layer.roles]
            if any(lr_mults):
                return layer.name
    return None


def _plan_batching(job: Job, data: Data, rank: int) -> Batching:
    sample_size = sum(math.prod(rule.shape) for rule in data.signature.inputs.values())
    norm = find_full_batch_norm(job)
    batching = Batching.plan(job.train, len(data.epoch), None if norm else sample_size)
    batching = batching.divide(job.parallel.workers, rank)
    if norm and batching.slices > 1:
        raise InputError(
            f"batch_size: full cannot be exact in slices, as {norm!r} normalises over the batch. Remove "
            "train.micro_batch, use group_norm or layer_norm, or give batch_size a number."
        )
    return batching


def _build_network(
    graph: Graph,
    batch: Batch,
    job: Job,
    data: Data,
    inputs: Mapping[str, Tensor],
    features: Mapping[str, Tensor],
) -> Network:
    layers, signature = job.model.resolved_layers, data.signature
    network = build_network(graph, batch, layers, inputs, signature.widths, training=True, known=features)
    for name, task in signature.outputs.items():
        task.check(network.outputs[name].shape[1:], data.preprocessing.size, name)
    return network


class LossSum(NamedTuple):
    """A loss summed over the valid rows. Its mean is `total / shares`."""

    total: Tensor
    shares: Tensor | None  # The sum of the rows' weights in the mean. It is None if each row counts for 1.


class Step:
    """Describes one training step, and the validation of its weights. It allocates and compiles nothing."""

    def __init__(self, job: Job, data: Data, backend: Backend, rank: int = 0) -> None:
        """If the job has several workers, this is the step of the worker numbered `rank`."""
        self.job, self.data = job, data
        self.precision = precision = select_precision(job, backend, data.preprocessing.size)
        self.batching = _plan_batching(job, data, rank)
        self.feed = Feed(self.batching, precision)
        if job.parallel.is_synchronous and (job.parallel.batch_norm == "all" or find_full_batch_norm(job)):
            self.feed.pool_statistics()
        self.constants: dict[Tensor, NDArray[Any]] = {}  # The data set, and values derived from it.
        self.class_weights: dict[str, NDArray[Any]] = {}  # These are among the constants.
        self.stream: Stream | None = None  # It feeds the device if the data set stays on the host.

        graph = Graph(precision)
        cached = find_cacheable_outputs(job, data, self.batching.rows, precision)
        all_features = allocate_features(cached, len(data.train.x))
        batch, features = self._assemble(graph, all_features, backend.count_room_for_data())
        self.network = _build_network(graph, self.feed.batch, job, data, batch.inputs, features)
        with graph.within("loss"):
            loss_sum, shares = self._record_loss(graph, job, data, batch.targets)
        self.state = TrainingState(job, self.network, precision)
        gradients = self._record_backward(graph, loss_sum)
        keep = [loss_sum, *gradients.values(), *([shares] if shares else [])]

        self.gradients = self.state.trained.make_buffer("gradients", precision.real)
        self.state.trained.place_tensors(gradients, self.gradients)
        self.state.layout.place_tensors(collect_tensors(self.network), self.state.values)
        self.program = UnfusedProgram(graph.ops, keep, self._record_update(job, graph.ops, loss_sum, shares))

        signature, rows = data.signature, self.batching.rows
        self.validation = Inference(job, signature, rows, precision, self.state.weights, cached)
        self.feature_cache: FeatureCache | None = None
        if cached:
            forward = Inference(job, signature, rows, precision, self.state.values)
            self.feature_cache = FeatureCache(forward, data, all_features)

    def link(self, runtime: Runtime, plan: Plan, linker: Linker | None = None) -> Executable:
        """Make a plan of this step ready to run."""
        executable = runtime.link(plan, linker)
        return Streaming(self.stream, executable, runtime) if self.stream else executable

    def _add_constant(self, values: NDArray[Any]) -> Tensor:
        tensor = Tensor(values.shape, DType[values.dtype.name], "data", persistent=True)
        self.constants[tensor] = values
        return tensor

    def _assemble(
        self, graph: Graph, features: Mapping[str, NDArray[Any]], room: float
    ) -> tuple[Fields[Tensor], dict[str, Tensor]]:
        """Record the assembly of a batch, and of its cached features.

        The data set goes to the device if it fits in `room` bytes.
        """
        feed, data, real = self.feed, self.data, graph.precision.real
        arrays = prepare_for_device(Fields(data.train.inputs, data.train.targets), data.signature, real)
        arrays = Fields({**arrays.inputs, **features}, arrays.targets)  # No layer has the name of an input.
        self.stream = plan_stream(feed, arrays, PatchSampler.for_data(data, real), room)
        sample_of_row, rows = (self.stream or feed).sample_of_row, feed.batching.rows
        stored = self.stream.windows if self.stream else arrays.map(self._add_constant)

        def gather(x: Tensor) -> Tensor:
            def load(row: Expr, *position: Expr) -> Expr:
                return x.at(sample_of_row(feed.batch.source_row(row)), *position)

            return graph.compute((rows, *x.shape[1:]), load, x.dtype)

        samples = Fields({name: stored.inputs[name] for name in data.signature.inputs}, stored.targets)
        batch = assemble(
            graph, feed.batch, samples, sample_of_row, rows, data.signature, self.job.data.augment
        )
        with graph.within("input"):
            return batch, {name: gather(stored.inputs[name]) for name in features}

    def _record_loss(self, graph: Graph, job: Job, data: Data, targets: Mapping[str, Tensor]) -> LossSum:
        """Record the loss of each output, and return their weighted sum."""
        weights = [head.weight for head in job.heads.values()]
        losses = [self._sum_loss(graph, h.loss, data, name, targets[name]) for name, h in job.heads.items()]
        if len(losses) == 1:
            return LossSum(graph.map(lambda total: total * weights[0], losses[0].total), losses[0].shares)
        return LossSum(self._combine_losses(graph, job, losses, weights), None)

    def _combine_losses(self, graph: Graph, job: Job, losses: list[LossSum], weights: list[float]) -> Tensor:
        """Return sum(weight * total * rows / shares), in which every row counts for 1."""
        is_split = self.batching.slices > 1 or job.parallel.is_decoupled
        if is_split and any(loss.shares for loss in losses):
            raise InputError(
                "with several outputs, a loss with class weights or masks needs its whole batch at once. "
                "Remove train.micro_batch and parallel.mode, and give train.batch_size a number that fits."
            )
        rows = self.feed.count.to(graph.precision.real)
        terms = []
        for (total, shares), weight in zip(losses, weights):
            if shares and job.parallel.is_synchronous:
                shares = all_reduce(graph, shares, job.parallel.workers)
            terms.append(weight * total.at() * (divide_by_shares(rows, shares.at()) if shares else 1))
        return graph.compute((), lambda: sum(terms[1:], terms[0]))

    def _sum_loss(self, graph: Graph, loss: Loss, data: Data, name: str, target: Tensor) -> LossSum:
        """Record the loss of the output called `name`."""
        task, train = data.signature.outputs[name], data.train
        values = loss.compute_class_weights(
            task.names, lambda: task.count_classes(train.targets[name], train.rows), len(train)
        )
        weights = None
        if values is not None:
            self.class_weights[name] = np.asarray(values, graph.precision.real.name)
            weights = self._add_constant(self.class_weights[name])
        is_valid = self.feed.batch.is_valid

        def sum_valid_rows(x: Tensor) -> Tensor:
            return graph.reduce("sum", x.shape, lambda row: where(is_valid(row), x.at(row), 0), ())

        shares = loss.compute_sample_weights(graph, target, weights)
        total = sum_valid_rows(loss.compute_losses(graph, self.network.outputs[name], target, weights))
        return LossSum(total, sum_valid_rows(shares) if shares else None)

    def _record_backward(self, graph: Graph, loss_sum: Tensor) -> dict[str, Tensor]:
        """Return, for each trained parameter, the gradient of the mean loss of the whole batch."""
        trained = self.state.trained.parameters
        if not trained:
            raise InputError("the model has nothing to train. Give it a layer whose lr_mult is above 0.")
        with graph.within("loss"):
            mean = graph.map(lambda total: total / self.feed.count.to(total.dtype), loss_sum)
            if scale := self.state.loss_scale:
                mean = graph.map(lambda mean: mean * scale.factor, mean)
            found = differentiate(graph, mean, [parameter.tensor for parameter in trained])
        return {parameter.name: found[parameter.tensor] for parameter in trained}

    def _record_update(
        self, job: Job, passes: list[Op], loss_sum: Tensor, shares: Tensor | None
    ) -> Callable[[list[Op]], Program]:
        """Record the counters and the update. Return a function that puts the fused passes between them."""
        before, after, finish = (Graph(self.precision) for _ in range(3))
        slices, reweighted = self.batching.slices, shares is not None
        with before.within("input"):
            self.feed.start_slice(before)
        with after.within("update"), finish.within("update"):
            total = self._accumulate(after) if slices > 1 or job.parallel.is_decoupled else self.gradients
            divisor = shares or self.feed.batch.valid
            self.feed.end_slice(after, loss_sum.at(), divisor.at().to(loss_sum.dtype))
            self.sharded_update = sharded = ShardedUpdate(job, self.feed, self.state, total)
            shard = sharded.reduce_gradients(finish, reweighted)
            record_update(finish, job, self.feed, self.state, total, reweighted, shard)
            self.feed.end_step(finish)
        pack_runtime_scalars([*before.ops, *passes, *after.ops, *finish.ops])
        frame = sharded.complete_program(Program([], finish.ops, slices))
        return lambda fused: replace(frame, body=sharded.insert_sends([*before.ops, *fused, *after.ops]))

    def _accumulate(self, graph: Graph) -> Tensor:
        """Add this micro-batch's gradients to their running sum.

        A short batch leaves some micro-batches with no valid row. They are skipped, as their gradients may
        not be finite.
        """
        total = self.state.trained.make_buffer("gradient_sum", self.precision.real)
        own = where(self.feed.batch.valid.at() > 0, self.gradients.over(total.shape), 0)
        graph.assign({total: self.feed.carry_over(total.over(total.shape)) + own})
        return total
