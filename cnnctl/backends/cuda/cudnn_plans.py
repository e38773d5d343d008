"""Builds and runs cuDNN's execution plans, through the graph API of cudnn-frontend.

A plan is an engine with settings for its knobs. We name it as an `Algorithm`, such as `cudnn_7 tile_size=2`.
A run records that name, and builds the same plan from it when it resumes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cudnn
from cuda.pathfinder import load_nvidia_dynamic_lib

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.backends.cuda.cudnn_layout import CUDNN_PREFIX, CudnnConv
from cnnctl.backends.cuda.driver import explain_broken_cudnn
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from cnnctl.units import format_bytes

# cuDNN opens these libraries by name, which finds pip's copies only if they are loaded already. It aborts
# the process if it cannot find cublasLt.
LIBRARIES = ("cudart", "cublasLt", "nvrtc")
HEURISTICS = [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
MATH_TYPES = {
    DType.float16: ("tensor_core", "fma"),
    DType.bfloat16: ("tensor_core", "fma"),
    DType.float32: ("fma", "tensor_core_converted"),  # Tensor cores round float32 to TF32.
    DType.float64: (),
}
MAX_SUGGESTIONS = {"tensor_core": 12, "tensor_core_converted": 8, "fma": 4}
BRIEF_SUGGESTIONS = {"tensor_core": 6, "tensor_core_converted": 4, "fma": 3}
MAX_WORKSPACE_BYTES = 1 << 30
DATA_TYPES = {
    DType.float16: cudnn.data_type.HALF,
    DType.bfloat16: cudnn.data_type.BFLOAT16,
    DType.float32: cudnn.data_type.FLOAT,
}
# For each pass, this gives the method of cuDNN's graph and the names of its two operands.
GRAPH_METHODS = {
    "forward": ("conv_fprop", "image", "weight"),
    "backward_data": ("conv_dgrad", "loss", "filter"),
    "backward_filter": ("conv_wgrad", "image", "loss"),
}
CUDNN_ERRORS = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    graph: Any
    index: int  # This is the plan's place among those of the graph.
    tensors: Sequence[Any]  # These are cuDNN's descriptions of the two operands and the result.
    get_handle: Callable[[int], Any]  # This returns the cuDNN handle for a stream.
    workspace_bytes: int

    def execute(self, pointers: Sequence[int], stream: Any) -> None:
        """Enqueue the convolution. The pointers are to the two operands, the result and the workspace."""
        *tensor_pointers, workspace = pointers
        try:
            arguments = dict(zip(self.tensors, tensor_pointers))
            self.graph.execute_plan_at_index(
                arguments, workspace, self.index, handle=self.get_handle(stream.ptr)
            )
        except CUDNN_ERRORS as error:
            raise RunError(f"cuDNN failed: {error}") from error


class Cudnn:
    """cuDNN on the current card. It keeps every plan that it has built."""

    def __init__(self, described_card: str | None = None) -> None:
        """Given a card's properties as JSON, cuDNN plans for that card instead. It can then run nothing."""
        for library in LIBRARIES:
            load_nvidia_dynamic_lib(library)
        self.version = f"cuDNN {cudnn.backend_version()}"
        if described_card:
            self._target = {"device_property": cudnn.create_device_properties(described_card)}
        else:
            self._target = {"handle": cudnn.create_handle()}
        self._get_stream_handle = functools.cache(_create_stream_handle)
        self._suggestions: dict[tuple[CudnnConv, bool], list[Algorithm]] = {}
        self._plans: dict[tuple[CudnnConv, Algorithm], ExecutionPlan] = {}

    def suggest_algorithms(self, conv: CudnnConv, brief: bool = False) -> list[Algorithm]:
        """List the first few plans that cuDNN's heuristics suggest and that can be built."""
        if (conv, brief) not in self._suggestions:
            counts = BRIEF_SUGGESTIONS if brief else MAX_SUGGESTIONS
            found: list[Algorithm] = []
            for math_type in MATH_TYPES[conv.dtype]:
                found += islice(self._build_suggestions(conv, math_type, brief), counts[math_type])
            if MATH_TYPES[conv.dtype] and not found:
                self.check_engines()
            self._suggestions[conv, brief] = list(dict.fromkeys(found))
        return self._suggestions[conv, brief]

    def check_engines(self) -> None:
        """Raise an InputError if cuDNN cannot plan even an ordinary convolution.

        cuDNN loads its engines on first use. If that fails, it does not say so, but declines everything.
        """
        ordinary = CudnnConv("forward", Geometry(8, (8, 8), 8, 8, (3, 3)), DType.float32)
        try:
            graph, _ = self._build_graph(ordinary)
            graph.create_execution_plans(HEURISTICS)
            graph.build_plans()
        except CUDNN_ERRORS as error:
            raise InputError(explain_broken_cudnn(error)) from error

    def build_plan(self, conv: CudnnConv, algorithm: Algorithm) -> ExecutionPlan:
        """Return the plan with this engine and these knobs, or raise Unsupported."""
        if (conv, algorithm) not in self._plans:
            try:
                graph, tensors = self._build_graph(conv)
                knobs = {cudnn.knob_type.__members__[name.upper()]: value for name, value in algorithm.knobs}
                graph.create_execution_plan(int(algorithm.name.removeprefix(CUDNN_PREFIX)), knobs)
                _restrict_numerics(graph, algorithm.math_type)
                newest = graph.get_execution_plan_count() - 1
                self._plans[conv, algorithm] = self._build_plan_at(graph, newest, tensors)
            except (*CUDNN_ERRORS, KeyError) as error:
                raise Unsupported(f"cuDNN declines: {error}") from error
        return self._plans[conv, algorithm]

    def _build_suggestions(self, conv: CudnnConv, math_type: str, brief: bool) -> Iterator[Algorithm]:
        """Each plan is built only when the caller asks for the next one."""
        try:
            graph, tensors = self._build_graph(conv)
            graph.create_execution_plans(HEURISTICS)
            _restrict_numerics(graph, math_type)
            if brief:
                graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
        except CUDNN_ERRORS:
            return
        for index in range(graph.get_execution_plan_count()):
            with contextlib.suppress(*CUDNN_ERRORS):  # The plans that were just ruled out also fail here.
                engine, knobs = graph.get_engine_and_knobs_at_index(index)
                named_knobs = tuple(sorted((knob.name.lower(), value) for knob, value in knobs.items()))
                algorithm = Algorithm(f"{CUDNN_PREFIX}{engine}", named_knobs, math_type=math_type)
                self._plans[conv, algorithm] = self._build_plan_at(graph, index, tensors)
                yield algorithm

    def _build_plan_at(self, graph: Any, index: int, tensors: Sequence[Any]) -> ExecutionPlan:
        graph.build_plan_at_index(index)
        workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        if workspace_bytes > MAX_WORKSPACE_BYTES:
            raise ValueError(f"its workspace is {format_bytes(workspace_bytes)}")
        return ExecutionPlan(graph, index, tensors, self._get_stream_handle, workspace_bytes)

    def _build_graph(self, conv: CudnnConv) -> tuple[Any, list[Any]]:
        """Describe the convolution to cuDNN. Return the graph, with its two operands and its result.

        The number of groups is not passed, because cuDNN infers it from the filter's shape.
        """
        g, storage, compute = conv.geometry, DATA_TYPES[conv.dtype], cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=storage,
            intermediate_data_type=compute,
            compute_data_type=compute,
            **self._target,
        )
        method, *names = GRAPH_METHODS[conv.kind]
        *operand_layouts, result_layout = map(_describe_nhwc, conv.shapes)
        operands = {
            name: graph.tensor(name=name, data_type=storage, **layout)
            for name, layout in zip(names, operand_layouts)
        }
        result = getattr(graph, method)(
            **operands,
            pre_padding=list(g.padding),
            post_padding=list(g.padding),
            stride=list(g.stride),
            dilation=list(g.dilation),
        )
        result.set_dim(result_layout["dim"]).set_stride(result_layout["stride"])
        result.set_output(True).set_data_type(storage)
        graph.validate()
        graph.build_operation_graph()
        return graph, [*operands.values(), result]


def _create_stream_handle(stream: int) -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


def _restrict_numerics(graph: Any, math_type: str) -> None:
    """Rule out the plans that are not deterministic, or that compute otherwise than `math_type` says."""
    note = cudnn.numerical_note
    graph.deselect_numeric_notes([note.NONDETERMINISTIC, note.REDUCED_PRECISION_REDUCTION])
    graph.deselect_numeric_notes([note.WINOGRAD_TILE_13x13])  # So large a tile loses digits in float32.
    if math_type != "tensor_core_converted":
        graph.deselect_numeric_notes([note.DOWN_CONVERT_INPUTS])
    if math_type == "fma":
        graph.deselect_numeric_notes([note.TENSOR_CORE])
    else:
        graph.select_numeric_notes([note.TENSOR_CORE])


def _describe_nhwc(shape: Sequence[int]) -> dict[str, list[int]]:
    """cuDNN always lists the axes as NCHW. It is the strides that say that the memory is NHWC."""
    n, h, w, c = shape
    return {"dim": [n, c, h, w], "stride": [h * w * c, 1, w * c, c]}
