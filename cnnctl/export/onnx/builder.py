"""Builds an ONNX graph node by node. Feature maps are NCHW here, while the engine's are NHWC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from cnnctl.installation import VERSION

OPSET, IR_VERSION = 17, 8  # These are the oldest with LayerNormalization, so old runtimes open the file too.
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2  # This has LabelEncoder, which looks up a table's words.


class Port(NamedTuple):
    """An input or an output of the model."""

    value: str  # This is its name inside the graph.
    shape: tuple[int | str, ...]  # This is the shape of one sample. A name stands for a free size.
    dtype: str = "float32"


class GraphBuilder:
    """Collects nodes and constants. Each method returns the name of the value that it adds.

    A name starts with the current `layer` and a slash. No layer's name has a slash, so names never clash.
    """

    def __init__(self) -> None:
        self.layer = "input"
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, NDArray[Any]] = {}
        self._rows_of: dict[str, str] = {}  # This has the rows from which each 1x1 feature map was made.

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_with_outputs(op, 1, *inputs, **attributes)[0]

    def add_with_outputs(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{self.layer}/{op}_{len(self._nodes)}"
        outputs = [name, *(f"{name}_{number}" for number in range(1, count))]
        self._nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def add_named(self, op: str, name: str, *inputs: str) -> str:
        self._nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    def add_constant(self, array: NDArray[Any], name: str = "") -> str:
        name = name or f"{self.layer}/constant_{len(self._constants)}"
        self._constants[name] = array
        return name

    def add_floats(self, values: ArrayLike, name: str = "") -> str:
        return self.add_constant(np.asarray(values, np.float32), name)

    def add_integers(self, values: ArrayLike) -> str:
        return self.add_constant(np.asarray(values, np.int64))

    def cast(self, x: str, dtype: str) -> str:
        return self.add("Cast", x, to=_get_element_type(dtype))

    def reshape(self, x: str, sample_shape: Sequence[int]) -> str:
        return self.add("Reshape", x, self.add_integers([0, *sample_shape]))

    def pad(self, x: str, before: Sequence[int], after: Sequence[int]) -> str:
        """Add so many zeros before and after the channels, the rows and the columns."""
        return self.add("Pad", x, self.add_integers([0, *before, 0, *after]))

    def slice(self, x: str, kept: Mapping[int, range]) -> str:
        """Keep a range along each of the given axes. As in Python, a negative bound counts from the end."""
        starts = self.add_integers([part.start for part in kept.values()])
        stops = self.add_integers([part.stop for part in kept.values()])
        return self.add("Slice", x, starts, stops, self.add_integers(list(kept)))

    def flatten(self, x: str) -> str:
        """Turn a feature map into rows. This adds no node if `unflatten` made the map."""
        return self._rows_of.get(x) or self.add("Flatten", x)

    def unflatten(self, rows: str, channels: int) -> str:
        """Turn rows into a 1x1 feature map. OpenCV 4 cannot load an Unsqueeze of two axes."""
        x = self.reshape(rows, [channels, 1, 1])
        self._rows_of[x] = rows
        return x

    def make_model(self, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> onnx.ModelProto:
        """Make a model of the nodes and constants that the outputs depend on."""
        nodes = [helper.make_node("Identity", [port.value], [name], name) for name, port in outputs.items()]
        needed = {port.value for port in outputs.values()}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        constants = [
            numpy_helper.from_array(array, name) for name, array in self._constants.items() if name in needed
        ]
        graph = helper.make_graph(nodes[::-1], "network", _describe(inputs), _describe(outputs), constants)
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == ML_DOMAIN for node in nodes):
            opsets.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
        return helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=IR_VERSION,
            producer_name="cnnctl",
            producer_version=VERSION,
        )


def _describe(ports: Mapping[str, Port]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, _get_element_type(port.dtype), ["N", *port.shape])
        for name, port in ports.items()
    ]


def _get_element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
