"""cuDNN's plans for a convolution, each known by its engine and knobs."""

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
from cnnctl.backends.cuda.driver import broken_cudnn
from cnnctl.backends.cuda.staging import CUDNN, Problem
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry

LIBRARIES = ("cudart", "cublasLt", "nvrtc")  # that cuDNN opens by name. Without the second it aborts
HEURISTICS = [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
MATH_TYPES = {
    DType.float16: ("tensor_core", "fma"),
    DType.bfloat16: ("tensor_core", "fma"),
    DType.float32: ("fma", "tensor_core_converted"),  # tensor cores round it to TF32
    DType.float64: (),
}
MOST_PLANS = {"tensor_core": 12, "tensor_core_converted": 8, "fma": 4}
ORDINARY = Problem("forward", Geometry(8, (8, 8), 8, 8, (3, 3)), DType.float32)
LARGEST_WORKSPACE = 1 << 30
TYPES = {
    DType.float16: cudnn.data_type.HALF,
    DType.bfloat16: cudnn.data_type.BFLOAT16,
    DType.float32: cudnn.data_type.FLOAT,
}
CALLS = {
    "forward": ("conv_fprop", "image", "weight"),
    "backward_data": ("conv_dgrad", "loss", "filter"),
    "backward_filter": ("conv_wgrad", "image", "loss"),
}
DECLINED = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
NOTE = cudnn.numerical_note


@dataclass(frozen=True, eq=False)
class Plan:
    """Its launch has the operands, the result and a workspace."""

    graph: Any
    index: int
    tensors: Sequence[Any]
    handle_for: Callable[[int], Any]  # a stream
    workspace_bytes: int

    def run(self, pointers: Sequence[int], stream: Any) -> None:
        places = dict(zip(self.tensors, pointers))
        try:
            handle = self.handle_for(stream.ptr)
            self.graph.execute_plan_at_index(places, pointers[3], self.index, handle=handle)
        except DECLINED as error:
            raise RunError(f"cuDNN failed: {error}") from error


class Cudnn:
    """For the current device."""

    def __init__(self) -> None:
        for library in LIBRARIES:
            load_nvidia_dynamic_lib(library)
        self.version = f"cuDNN {cudnn.backend_version()}"
        self._handle, self._handle_for = cudnn.create_handle(), functools.cache(_handle_on)
        self._suggested: dict[Problem, list[Algorithm]] = {}
        self._plans: dict[tuple[Problem, Algorithm], Plan] = {}

    def algorithms(self, problem: Problem) -> list[Algorithm]:
        """Those that could be built, in cuDNN's order."""
        if problem not in self._suggested:
            kinds = MATH_TYPES[problem.dtype]
            found = [a for kind in kinds for a in islice(self._suggest(problem, kind), MOST_PLANS[kind])]
            if kinds and not found:
                self._require_engines()
            self._suggested[problem] = found
        return self._suggested[problem]

    def _require_engines(self) -> None:
        """They load late, and a cuDNN that cannot load them merely declines everything."""
        try:
            graph, _ = self._graph(ORDINARY)
            graph.create_execution_plans(HEURISTICS)
            graph.build_plans()
        except DECLINED as error:
            raise InputError(broken_cudnn(error)) from error

    def plan(self, problem: Problem, algorithm: Algorithm) -> Plan:
        if (problem, algorithm) not in self._plans:
            try:
                graph, tensors = self._graph(problem)
                knobs = {cudnn.knob_type.__members__[name.upper()]: value for name, value in algorithm.knobs}
                graph.create_execution_plan(int(algorithm.name.removeprefix(CUDNN)), knobs)
                _restrict(graph, algorithm.math_type)
                self._plans[problem, algorithm] = self._built(
                    graph, graph.get_execution_plan_count() - 1, tensors
                )
            except (*DECLINED, KeyError) as error:
                raise Unsupported(f"cuDNN declines: {error}") from error
        return self._plans[problem, algorithm]

    def _suggest(self, problem: Problem, math_type: str) -> Iterator[Algorithm]:
        try:
            graph, tensors = self._graph(problem)
            graph.create_execution_plans(HEURISTICS)
            _restrict(graph, math_type)
        except DECLINED:
            return
        for index in range(graph.get_execution_plan_count()):
            with contextlib.suppress(*DECLINED):  # which includes the plans that were just deselected
                engine, knobs = graph.get_engine_and_knobs_at_index(index)
                named = tuple(sorted((knob.name.lower(), value) for knob, value in knobs.items()))
                algorithm = Algorithm(f"{CUDNN}{engine}", named, True, math_type)
                self._plans[problem, algorithm] = self._built(graph, index, tensors)
                yield algorithm

    def _built(self, graph: Any, index: int, tensors: Sequence[Any]) -> Plan:
        graph.build_plan_at_index(index)
        workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        if workspace_bytes > LARGEST_WORKSPACE:
            raise ValueError(f"its workspace is {workspace_bytes:,} bytes")
        return Plan(graph, index, tensors, self._handle_for, workspace_bytes)

    def _graph(self, problem: Problem) -> tuple[Any, list[Any]]:
        """cuDNN tells the number of groups from the filters' shape."""
        g, stored, wide = problem.geometry, TYPES[problem.dtype], cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=stored, intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )
        (call, *roles), (*layouts, result) = CALLS[problem.kind], map(_channels_last, problem.shapes)
        operands = {role: graph.tensor(name=role, data_type=stored, **x) for role, x in zip(roles, layouts)}
        out = getattr(graph, call)(
            **operands,
            pre_padding=list(g.padding),
            post_padding=list(g.padding),
            stride=list(g.stride),
            dilation=list(g.dilation),
        )
        out.set_dim(result["dim"]).set_stride(result["stride"]).set_output(True).set_data_type(stored)
        graph.validate()
        graph.build_operation_graph()
        return graph, [*operands.values(), out]


def _handle_on(stream: int) -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


def _restrict(graph: Any, math_type: str) -> None:
    """To the plans that are what their Algorithm says. Any other then refuses to be built."""
    graph.deselect_numeric_notes([NOTE.NONDETERMINISTIC, NOTE.REDUCED_PRECISION_REDUCTION])
    if math_type != "tensor_core_converted":
        graph.deselect_numeric_notes([NOTE.DOWN_CONVERT_INPUTS])
    (graph.deselect_numeric_notes if math_type == "fma" else graph.select_numeric_notes)([NOTE.TENSOR_CORE])


def _channels_last(shape: Sequence[int]) -> dict[str, list[int]]:
    n, h, w, c = shape
    return {"dim": [n, c, h, w], "stride": [h * w * c, 1, w * c, c]}
