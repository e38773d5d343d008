"""Runs a model in onnxruntime, to learn the shape of each value and the content of each constant.

A value is constant if it depends on the inputs only through their shapes. So one run folds the subgraphs
that exporters leave around flattening, padding and resizing, whatever ops they are made of.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from cnnctl.errors import InputError
from cnnctl.onnx_runtime import onnxruntime

Array = NDArray[Any]
READS_ONLY_SHAPE = ("Shape", "Size")
FATAL = 4  # At this level of logging, onnxruntime leaves its errors to the exceptions that it raises.


@dataclass(frozen=True, eq=False)
class Node:
    """An ONNX node whose result depends on the model's inputs."""

    proto: onnx.NodeProto
    place: int  # Nodes with a lower place run earlier.
    variables: tuple[str, ...]  # These inputs depend on the model's inputs. The others are constant.

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def inputs(self) -> Sequence[str]:
        return list(self.proto.input)

    @property
    def output(self) -> str:
        return str(self.proto.output[0])

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute."""
        values = (helper.get_attribute_value(each) for each in self.proto.attribute if each.name == name)
        value = next(values, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


class Trace:
    """A model, and what one run of it on `inputs` has shown."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> None:
        self.model = model
        self.inputs = inputs
        self.outputs = [output.name for output in model.graph.output]
        self.opset = max((each.version for each in model.opset_import if each.domain == ""), default=1)
        self.nodes = _find_variable_nodes(model.graph, set(inputs))
        self.producers = {name: node for node in self.nodes for name in node.proto.output}

        names = [name for node in model.graph.node for name in node.output if name]
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in names if name not in self.outputs
        )
        self._session = _open_session(model)
        values = {name: x for name, x in self.run(inputs, names).items() if isinstance(x, np.ndarray)}
        self.shapes = {name: x.shape for name, x in values.items()}
        self.dtypes = {name: x.dtype for name, x in values.items()}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.constants |= {n: x for n, x in values.items() if n not in self.producers and n not in inputs}

    def run(self, inputs: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """Return the inputs together with these values."""
        names = [name for name in names if name not in inputs]
        return {**inputs, **dict(zip(names, _run_session(self._session, names, inputs)))}

    def isolate(self, nodes: Sequence[Node], source: str, result: str) -> Subgraph:
        """Make a float32 model of some nodes, which read nothing but `source`, constants and each other."""
        read = {name for node in nodes for name in node.inputs} & self.constants.keys()
        arrays = {name: self.constants[name] for name in read}
        constants = [
            numpy_helper.from_array(x.astype(np.float32) if x.dtype.kind == "f" else x, name)
            for name, x in arrays.items()
        ]
        protos = [
            helper.make_node("Identity", node.inputs, [node.output])
            if self.is_float_cast(node)
            else node.proto
            for node in nodes
        ]
        port = helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(protos, "part", [port], [onnx.ValueInfoProto(name=result)], constants)
        model = helper.make_model(
            graph, opset_imports=self.model.opset_import, ir_version=max(4, self.model.ir_version)
        )
        return Subgraph(_open_session(model), source)

    def is_float_cast(self, node: Node) -> bool:
        """Tell whether a node only changes the type in which its numbers are stored."""
        return (
            node.op in ("Cast", "CastLike")
            and self.dtypes[node.output].kind == "f"
            and self.dtypes[node.inputs[0]].kind != "b"
        )


@dataclass(frozen=True)
class Subgraph:
    """A part of a model, as a function of one array."""

    session: Any
    source: str

    def __call__(self, x: Array) -> Array:
        return _run_session(self.session, None, {self.source: np.ascontiguousarray(x, np.float32)})[0]


def _find_variable_nodes(graph: onnx.GraphProto, inputs: set[str]) -> list[Node]:
    """Return the nodes that lie on a path from the inputs' numbers to an output."""
    nodes, variable = [], set(inputs)
    for place, proto in enumerate(graph.node):
        read = tuple(name for name in _list_reads(proto) if name in variable)
        if read and proto.op_type not in READS_ONLY_SHAPE and not _reads_only_type(proto, variable):
            nodes.append(Node(proto, place, read))
            variable.update(filter(None, proto.output))
    return nodes


def _reads_only_type(proto: onnx.NodeProto, variable: set[str]) -> bool:
    return proto.op_type == "CastLike" and proto.input[0] not in variable


def _list_reads(proto: onnx.NodeProto) -> list[str]:
    """The branches of an `If` and the body of a `Loop` may read values that are not among its inputs."""
    inner = [name for attribute in proto.attribute for node in attribute.g.node for name in _list_reads(node)]
    return [*proto.input, *inner]


def _open_session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = FATAL
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # The errors of onnxruntime have no base class of their own.
        raise CannotRun(error) from None


def _run_session(session: Any, names: Sequence[str] | None, inputs: Mapping[str, Array]) -> list[Array]:
    try:
        return list(session.run(names, inputs))
    except Exception as error:
        raise CannotRun(error) from None


class CannotRun(InputError):
    """onnxruntime refuses a model or its input."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"onnxruntime cannot run it: {str(cause)[:500]!r}")
