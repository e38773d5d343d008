"""Runs the map that follows a convolution of a chain, on one panel of its channels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.chain.matrix import Matrix
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.stores import should_bypass_cache, write_stores
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import resize_vector
from cnnctl.kernels.reductions import combine, make_identity


@dataclass(frozen=True)
class Epilogue:
    """The map `op`, for `width` channels of the block that starts at `first_pixel`.

    Inside a chain, its one result goes to the matrix `destination`. At the end of the chain there is none,
    and it stores to its tensors. If it reduces, `partials` has a row of results for each row of pixels.
    """

    args: Arguments
    op: Map
    lanes: int
    first_pixel: Expr
    first_channel: Expr
    width: int
    destination: Matrix | None = None
    partials: Mapping[Store, Tensor] = field(default_factory=dict)

    def prefetch(self, first: Expr, count: int) -> None:
        """Prefetch what the map will read and write for `count` of the block's pixels."""
        written = [] if self.destination else [store.target for store in self.op.stores if not store.reduce]
        cached = [tensor for tensor in written if not should_bypass_cache(self.op, tensor, self.lanes)]
        for tensor in dict.fromkeys(find_feature_maps(self.op.formulas, self.op.shape) + cached):
            pixels = Matrix(self.args[tensor] + self.first_channel, tensor.storage_shape[3])
            for i in range(count):
                for c in range(0, self.width, self.lanes):
                    self.args.kernel.prefetch(pixels.at(self.first_pixel + first + i, c))

    def run(self, first: Expr, count: Value, read_result: Callable[[Expr, int], Expr]) -> None:
        """Run the map on `count` of the block's pixels. If it reduces, these must be one row of an image.

        `read_result` loads a vector of the convolution's result, given its pixel and its channel among these.
        """
        k, lanes = self.args.kernel, self.lanes
        vectors = {c: min(lanes, self.width - c) for c in range(0, self.width, lanes)}
        with k.routine():
            totals = {(s, c): k.variable(make_identity(s), lanes) for s in self.partials for c in vectors}
            with k.loop(count) as i:
                for c, valid in vectors.items():
                    for store, value in self._write(first + i, c, valid, read_result(i, c)).items():
                        k.set(totals[store, c], combine(store, k.get(totals[store, c]), value))
            for (store, c), total in totals.items():
                partial = self.args.element(self.partials[store], self._locate(first, c))
                k.store(partial, resize_vector(k.get(total), vectors[c]))

    def _write(self, pixel: Expr, channel: int, valid: int, result: Expr) -> dict[Store, Expr]:
        """Store one vector, of which `valid` lanes exist, and return the values that are to be reduced."""
        position = self._locate(pixel, channel)
        if self.destination is None:
            return write_stores(self.args, self.op, position, valid, self.lanes, result)
        (value,) = self.args.evaluate(self.op.formulas, position, result, valid, width=self.lanes)
        self.args.kernel.store(self.destination.at(pixel, channel), value, self.lanes)
        return {}

    def _locate(self, pixel: Expr, channel: int) -> list[Expr]:
        return [*unravel(self.first_pixel + pixel, self.op.shape[:3]), self.first_channel + channel]
