"""An ONNX graph in the making. Feature maps are (batch, channels, height, width) here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper


class Nodes:
    """Values go by name. A node's name starts with its `layer`, and no layer's name has a slash."""

    def __init__(self) -> None:
        self.layer = "input"
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, NDArray[Any]] = {}
        self._flat: dict[str, str] = {}

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.layer}/{op}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, array: NDArray[Any], name: str = "") -> str:
        name = name or f"{self.layer}/constant_{len(self._constants)}"
        self._constants[name] = array
        return name

    def floats(self, values: ArrayLike, name: str = "") -> str:
        return self.constant(np.asarray(values, np.float32), name)

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.int64))

    def reshape(self, x: str, sample_shape: Sequence[int]) -> str:
        return self.add("Reshape", x, self.integers([0, *sample_shape]))

    def slice(self, x: str, kept: Mapping[int, range]) -> str:
        starts, stops = [part.start for part in kept.values()], [part.stop for part in kept.values()]
        return self.add("Slice", x, *map(self.integers, (starts, stops, list(kept))))

    def flat(self, x: str) -> str:
        """A feature map as rows."""
        return self._flat.get(x) or self.add("Flatten", x)

    def unflat(self, rows: str) -> str:
        """Rows as a 1x1 feature map. Flattening that again costs nothing."""
        x = self.add("Unsqueeze", rows, self.integers([2, 3]))
        self._flat[x] = rows
        return x

    def graph(
        self, sources: Sequence[onnx.ValueInfoProto], results: Sequence[tuple[str, onnx.ValueInfoProto]]
    ) -> onnx.GraphProto:
        """All that the `results` depend on. Each pairs a value with its outside name."""
        kept = [helper.make_node("Identity", [value], [info.name], info.name) for value, info in results]
        needed = {value for value, _ in results}
        for node in reversed(self._nodes):
            if node.name in needed:
                kept.append(node)
                needed.update(node.input)
        constants = [
            numpy_helper.from_array(a, name) for name, a in self._constants.items() if name in needed
        ]
        return helper.make_graph(kept[::-1], "network", sources, [info for _, info in results], constants)
