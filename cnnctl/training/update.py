"""The end of a step: clipping, the optimizer and the averaged weights, over the flat buffers."""

from __future__ import annotations

from typing import NamedTuple

from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import minimum, sqrt
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Network
from cnnctl.optim import MatrixOptimizer
from cnnctl.training.checkpoint import TRAINING
from cnnctl.training.feed import Feed
from cnnctl.training.parameters import Group, Segments, all_segments, groups, trained_parameters


class State:
    """The buffers that training changes."""

    def __init__(self, job: Job, network: Network, real: DType) -> None:
        self.whole, self.trained = all_segments(network), Segments(trained_parameters(network))
        self.values = self.whole.buffer("values", real)
        self.averages = self.whole.buffer("averages", real) if job.train.ema else None
        self.history = {name: self.trained.buffer(name, real) for name in job.optimizer.history}
        self.groups = list(groups(self.trained, matrices_apart=isinstance(job.optimizer, MatrixOptimizer)))
        self.statistics = network.statistics

    @property
    def weights(self) -> Tensor:
        """Those that validation uses."""
        return self.averages or self.values

    def sections(self) -> dict[str, tuple[Segments, Tensor]]:
        """Each buffer, by the prefix of its parameters' names in a checkpoint."""
        own = {f"{TRAINING}weights/": (self.whole, self.values)} if self.averages else {}
        history = {f"{TRAINING}history/{name}/": (self.trained, h) for name, h in self.history.items()}
        return {"": (self.whole, self.weights), **own, **history}


class Portion(NamedTuple):
    """What one of several workers updates."""

    groups: list[Group]
    squares: Tensor | None  # of all workers' gradients, summed, where clipping needs it


def record_update(
    graph: Graph,
    job: Job,
    feed: Feed,
    state: State,
    gradients: Tensor,
    reweighted: bool,
    portion: Portion | None = None,
) -> None:
    step = feed.batch.step.at()
    scale = _gradient_scale(
        graph, job, feed.reweighting if reweighted else 1, gradients, portion.squares if portion else None
    )

    def averaged(group: Group, new: Expr) -> dict[Tensor, Expr]:
        if not (state.averages and job.train.ema):
            return {}
        average = group.of(state.averages)
        return {average: _moving_average(_element(average), new, job.train.ema, step)}

    optimizer = job.optimizer
    for group in (portion or state).groups:
        values, rate = group.of(state.values), feed.rate * group.lr_mult
        history = {name: group.of(buffer) for name, buffer in state.history.items()}
        old = {name: _element(tensor) for name, tensor in history.items()}
        w, g = _element(values), _element(group.of(gradients)) * scale
        if group.matrix and isinstance(optimizer, MatrixOptimizer):
            with graph.within(group.matrix):
                new, remembered = optimizer.update_matrix(
                    graph, group.shape, w, g, old, rate, group.decay_mult
                )
        else:
            new, remembered = optimizer.update(w, g, old, rate, step, group.decay_mult)
        graph.assign({values: new, **{history[n]: h for n, h in remembered.items()}, **averaged(group, new)})

    untrained = Group(0, 0, state.trained.size, (state.whole.size - state.trained.size,))
    if state.averages and untrained.shape[0]:
        graph.assign(averaged(untrained, _element(untrained.of(state.values))))


def _gradient_scale(graph: Graph, job: Job, scale: Value, gradients: Tensor, squares: Tensor | None) -> Value:
    """Clipping follows PyTorch's clip_grad_norm_."""
    limit = job.train.clip_norm
    if limit is None:
        return scale
    squares = squares or graph.sum(lambda g: g * g, gradients)
    return graph.map(lambda s: scale * minimum(limit / (sqrt(s) * scale + 1e-6), 1), squares).at()


def _moving_average(average: Expr, new: Expr, decay: float, step: Expr) -> Expr:
    """The decay starts low, or a short run's average would still hold its random first weights."""
    earlier = step.to(new.dtype)
    return average + (new - average) * (1 - minimum((earlier + 1) / (earlier + 10), decay))


def _element(tensor: Tensor) -> Expr:
    return tensor.over(tensor.shape)
