"""The ops that a step gains when several workers share it. Like the step, this only describes them.

In `sync` mode the update is sharded, as in ZeRO's first stage. The flat buffer of gradients is cut into
buckets, and each bucket into one shard for each worker. A step then has three phases:

1. Reduce-scatter. As soon as the backward pass has finished a bucket, each of its shards is sent to the
   worker that owns it. The owner adds them up in the order of the ranks, so the sum always has the same bits.
2. Update. Each worker runs the optimizer on its own shards only.
3. All-gather. Each worker sends its new weights to all others.

In `periodic` mode, a worker only scales its gradient, and updates all weights itself. In `async` mode, the
update is taken out of the step, and a parameter server runs it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from cnnctl.compiler.program import Program
from cnnctl.graph.builder import Graph
from cnnctl.graph.collectives import all_gather, all_reduce, split_rows
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, const, indices
from cnnctl.graph.maths import where
from cnnctl.graph.ops import Exchange, Map, Op, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.kernels.bfloat16 import round_to_bits
from cnnctl.kernels.language import bitcast
from cnnctl.training.step.feed import Feed
from cnnctl.training.step.parameters import ALIGNMENT, ParameterGroup
from cnnctl.training.step.update import TrainingState, UpdateShard, needs_gradient_norm

MAX_BUCKETS = 8
MIN_BUCKET_ELEMENTS = 2**16
LAYER = "exchange"

Bucket = list[range]  # For each worker, this has the elements of the flat buffers that it owns.


class ShardedUpdate:
    """After the step's body has run, `gradients` holds this worker's part of the whole batch's gradient."""

    def __init__(self, job: Job, feed: Feed, state: TrainingState, gradients: Tensor) -> None:
        self._feed, self._state, self.gradients = feed, state, gradients
        self._workers, self._rank = feed.batching.workers, feed.batching.rank
        self._mode = job.parallel.mode if self._workers > 1 else None
        self._sends_bfloat16 = job.parallel.transport == "bfloat16"
        self._needs_gradient_norm = needs_gradient_norm(job, state)
        self.server_program = Program([])  # In `async` mode, this becomes the update.
        self._early_sends: list[tuple[Tensor, list[Op]]] = []  # Each bucket, with the ops that send it.

    @cached_property
    def buckets(self) -> list[Bucket]:
        size, workers = self._state.trained.size, self._workers
        # An optimizer such as Muon updates a matrix as a whole, so no cut may divide one. In small buckets,
        # all matrices would then fall to the same worker. With any such matrix there is only one bucket.
        matrices = [group for group in self._state.groups if group.matrix]
        buckets = 1 if matrices else max(1, min(MAX_BUCKETS, size // MIN_BUCKET_ELEMENTS))
        count = buckets * workers
        even_cuts = [size // ALIGNMENT * i // count * ALIGNMENT for i in range(count + 1)]
        cuts = [_move_out_of_matrices(cut, matrices) for cut in even_cuts]
        shards = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
        return [shards[first : first + workers] for first in range(0, count, workers)]

    @property
    def statistics(self) -> Tensor | None:
        """These are the batch norms' running statistics, which lie at the end of the buffer of values."""
        layout = self._state.layout
        start = min((layout.offsets[each.name] for each in self._state.statistics), default=layout.size)
        return _slice(self._state.values, range(start, layout.size)) if start < layout.size else None

    def reduce_gradients(self, finish: Graph, reweighted: bool) -> UpdateShard | None:
        """Add the ops that come before the update. Return what this worker updates, or None for all."""
        if self._mode == "periodic":
            self._scale_to_whole_batch(finish, reweighted)
        if self._mode != "sync":
            return None
        with finish.within(LAYER):
            # The backward pass reaches the last layers first, so their buckets are sent first.
            buckets = self.buckets[::-1]
            incoming = [self._scatter_bucket(bucket, finish) for bucket in buckets]
            self._reduce_counters(finish)
            totals = []
            for bucket, table in zip(buckets, incoming):
                if shard := bucket[self._rank]:
                    totals.append(_slice(self.gradients, shard))
                    finish.assign({totals[-1]: self._sum_over_workers(table)})
            return self._build_update_shard(finish, totals)

    def complete_program(self, program: Program) -> Program:
        """Add what comes after the update or, in `async` mode, move the update to the server."""
        if self._mode == "async":
            self.server_program = Program(program.finish)
            return replace(program, finish=())
        if self._mode == "sync":
            return replace(program, finish=[*program.finish, self.build_all_gather([self._state.values])])
        return program

    def insert_sends(self, body: Sequence[Op]) -> list[Op]:
        """Return the body, with each bucket sent as soon as the last of its gradients has been written."""
        ops = list(body)
        for gradients, sending in self._early_sends:
            writers = [i for i, op in enumerate(ops) if any(map(gradients.overlaps, op.writes))]
            after_last_writer = 1 + max(writers, default=0)
            ops[after_last_writer:after_last_writer] = sending
        return ops

    def build_all_gather(self, buffers: Sequence[Tensor]) -> Exchange:
        """Return the exchange that gives every worker the other workers' shards of these flat buffers."""
        others = [worker for worker in range(self._workers) if worker != self._rank]
        sends, receives = [], []
        for buffer, bucket, worker in itertools.product(buffers, self.buckets, others):
            if bucket[self._rank]:
                sends.append((worker, _slice(buffer, bucket[self._rank])))
            if bucket[worker]:
                receives.append((worker, _slice(buffer, bucket[worker])))
        return Exchange(tuple(sends), tuple(receives), LAYER)

    def _scatter_bucket(self, bucket: Bucket, finish: Graph) -> Tensor:
        """Start to send each shard to its owner. Return the table that gets our shard from every worker."""
        start, own = bucket[0].start, bucket[self._rank]
        source = outgoing = _slice(self.gradients, range(start, bucket[-1].stop))
        ops: list[Op] = []
        if self._sends_bfloat16:
            outgoing = Tensor(source.shape, DType.uint16, "outgoing", persistent=True)
            bits = round_to_bits(source.over(source.shape).to(DType.float32)).to(DType.int32)
            ops.append(Map(source.shape, (Store(outgoing, bits),), LAYER))
        incoming = Tensor((self._workers, len(own)), outgoing.dtype, "incoming", persistent=True)
        sends = [(w, outgoing.view((len(s),), s.start - start)) for w, s in enumerate(bucket) if s]
        receives = list(enumerate(split_rows(incoming))) if own else []
        ops.append(Exchange(tuple(sends), tuple(receives), LAYER, waits=False))

        if self._feed.batching.slices > 1:  # The gradient is complete only after the last micro-batch.
            finish.ops += ops
        else:
            self._early_sends.append((source, ops))
        return incoming

    def _reduce_counters(self, graph: Graph) -> None:
        """Sum the losses, and average the running statistics. This exchange also waits for the buckets."""
        feed = self._feed
        # Batch norms that take in all workers' rows already have the same statistics on every worker.
        statistics = None if feed.batch.valid_by_worker else self.statistics
        own = [feed.batch_loss, feed.batch_shares, *([statistics] if statistics else [])]
        losses, shares, *others = all_gather(graph, own, self._workers)
        graph.assign(
            {
                feed.batch_loss: self._sum_over_workers(losses),
                feed.batch_shares: self._sum_over_workers(shares),
            }
        )
        if statistics:
            # Averaging the differences from worker 0 leaves a frozen layer's statistics exactly as they are.
            first, *rest = (others[0].at(w, *indices(statistics.shape)) for w in range(self._workers))
            graph.assign({statistics: first + _add_all([other - first for other in rest]) / self._workers})

    def _sum_over_workers(self, table: Tensor) -> Expr:
        """Sum a table that has a row from each worker.

        A short batch leaves some workers without a sample. Their rows are skipped, as they may not be finite.
        """
        position, terms = indices(table.shape[1:]), []
        for worker in range(self._workers):
            value = table.at(worker, *position)
            if table.dtype is DType.uint16:
                value = bitcast(value.to(DType.uint32) << 16, DType.float32).to(self.gradients.dtype)
            has_samples = self._feed.count > worker * self._feed.batching.rows
            terms.append(where(has_samples, value, 0))
        return _add_all(terms)

    def _build_update_shard(self, graph: Graph, totals: Sequence[Tensor]) -> UpdateShard:
        """Clipping and loss scaling need the norm of the whole gradient, which takes one more exchange."""
        shards = [bucket[self._rank] for bucket in self.buckets]
        overlaps = [group.intersect(shard) for shard in shards for group in self._state.groups]
        groups = [group for group in overlaps if group]
        if not self._needs_gradient_norm:
            return UpdateShard(groups, None)
        squares = [graph.sum(lambda g: g * g, total).at() for total in totals]
        own = graph.compute((), lambda: _add_all([const(0, self.gradients.dtype), *squares]))
        return UpdateShard(groups, all_reduce(graph, own, self._workers))

    def _scale_to_whole_batch(self, graph: Graph, reweighted: bool) -> None:
        """Scale this worker's sums so that their mean over all workers is the sum of the whole batch."""
        feed, gradients, workers = self._feed, self.gradients, self._workers
        loss = feed.batch_loss.at() * workers
        shares = feed.batch_shares.at() * workers if reweighted else feed.count
        graph.assign({gradients: gradients.over(gradients.shape) * workers})
        graph.assign({feed.batch_loss: loss, feed.batch_shares: shares.to(gradients.dtype)})


def _move_out_of_matrices(cut: int, matrices: Sequence[ParameterGroup]) -> int:
    """If the cut is inside a matrix, move it to the nearer end of that matrix."""
    for matrix in matrices:
        if matrix.start < cut < matrix.stop:
            return min(matrix.start, matrix.stop, key=lambda end: abs(end - cut))
    return cut


def _add_all(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def _slice(buffer: Tensor, elements: range) -> Tensor:
    return buffer.view((len(elements),), elements.start)
