"""cuDNN's plans for a convolution, each known by its engine and knobs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cudnn
from cuda.pathfinder import load_nvidia_dynamic_lib

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.backends.cuda.staging import Problem
from cnnctl.errors import RunError
from cnnctl.graph.dtypes import DType

PREFIX = "cudnn_"
MOST_PLANS = {True: 12, False: 4}  # with tensor cores, and without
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
    handle: Any
    workspace_bytes: int

    def run(self, *pointers: int) -> None:
        places = dict(zip(self.tensors, pointers))
        try:
            self.graph.execute_plan_at_index(places, pointers[3], self.index, handle=self.handle)
        except DECLINED as error:
            raise RunError(f"cuDNN failed: {error}") from error


class Planner:
    """For the current device, and one stream."""

    def __init__(self, stream: int) -> None:
        load_nvidia_dynamic_lib("cudart")  # cuDNN's front end does not look for it in pip's folders
        self.version = f"cuDNN {cudnn.backend_version()}"
        self._handle = cudnn.create_handle()
        cudnn.set_stream(handle=self._handle, stream=stream)
        self._suggested: dict[Problem, list[Algorithm]] = {}
        self._plans: dict[tuple[Problem, Algorithm], Plan] = {}

    def algorithms(self, problem: Problem) -> list[Algorithm]:
        """Those that could be built, in cuDNN's order. Tensor cores would round float32 inputs."""
        if problem not in self._suggested:
            kinds = {DType.float64: (), DType.float32: (False,)}.get(problem.dtype, (True, False))
            found = [
                a
                for cores in kinds
                for a in itertools.islice(self._suggest(problem, cores), MOST_PLANS[cores])
            ]
            self._suggested[problem] = found
        return self._suggested[problem]

    def plan(self, problem: Problem, algorithm: Algorithm) -> Plan:
        if (problem, algorithm) not in self._plans:
            try:
                graph, tensors = self._graph(problem)
                knobs = {cudnn.knob_type.__members__[name.upper()]: value for name, value in algorithm.knobs}
                graph.create_execution_plan(int(algorithm.name.removeprefix(PREFIX)), knobs)
                _restrict(graph, algorithm.math_type == "tensor_core")
                self._plans[problem, algorithm] = self._built(
                    graph, graph.get_execution_plan_count() - 1, tensors
                )
            except (*DECLINED, KeyError) as error:
                raise Unsupported(f"cuDNN declines: {error}") from error
        return self._plans[problem, algorithm]

    def _suggest(self, problem: Problem, tensor_cores: bool) -> Iterator[Algorithm]:
        try:
            graph, tensors = self._graph(problem)
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            _restrict(graph, tensor_cores)
            graph.check_support()
        except DECLINED:
            return
        seen = set()
        for index in range(graph.get_execution_plan_count()):
            with contextlib.suppress(*DECLINED):  # which includes the plans that were just deselected
                engine, knobs = graph.get_engine_and_knobs_at_index(index)
                named = tuple(sorted((knob.name.lower(), value) for knob, value in knobs.items()))
                algorithm = Algorithm(
                    f"{PREFIX}{engine}", named, True, "tensor_core" if tensor_cores else "fma"
                )
                if algorithm not in seen:
                    seen.add(algorithm)
                    self._plans[problem, algorithm] = self._built(graph, index, tensors)
                    yield algorithm

    def _built(self, graph: Any, index: int, tensors: Sequence[Any]) -> Plan:
        graph.build_plan_at_index(index)
        workspace_bytes = graph.get_workspace_size_plan_at_index(index)
        if workspace_bytes > LARGEST_WORKSPACE:
            raise ValueError(f"its workspace is {workspace_bytes:,} bytes")
        return Plan(graph, index, tensors, self._handle, workspace_bytes)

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


def _restrict(graph: Any, tensor_cores: bool) -> None:
    """To the plans that are what their Algorithm says. Any other then refuses to be built."""
    graph.deselect_numeric_notes([NOTE.NONDETERMINISTIC, NOTE.DOWN_CONVERT_INPUTS])
    (graph.select_numeric_notes if tensor_cores else graph.deselect_numeric_notes)([NOTE.TENSOR_CORE])


def _channels_last(shape: Sequence[int]) -> dict[str, list[int]]:
    n, h, w, c = shape
    return {"dim": [n, c, h, w], "stride": [h * w * c, 1, w * c, c]}
