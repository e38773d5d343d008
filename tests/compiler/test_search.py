import math

import numpy as np
import pytest

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.backends.devices import open_backend
from cnnctl.compiler.autotune.problems import Pin, ProblemSet
from cnnctl.compiler.autotune.search import search
from cnnctl.compiler.autotune.selection import AlgorithmLimits, AlgorithmSelector
from cnnctl.compiler.autotune.validation import DeviceComparison
from cnnctl.compiler.choices import Choice
from cnnctl.compiler.pipeline import plan_program
from cnnctl.compiler.program import Program
from cnnctl.compiler.runtime import Runtime
from cnnctl.errors import InputError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import ALL_MAPS, Fusion, classify_conv
from cnnctl.graph.ops import Geometry, Store
from cnnctl.graph.tensor import Tensor
from tests.backends import cases
from tests.compiler.clocked import ClockedBackend

SMALL = Geometry(2, (4, 4), 3, 5, (3, 3))
REFINED = Algorithm("quick", (("tile", 2),))
SECONDS = {
    Algorithm("direct"): 10,
    Algorithm("quick"): 8,
    Algorithm("hungry"): 5,
    Algorithm("wrong"): 1,
    Algorithm("idle"): 1,
    Algorithm("atomic", deterministic=False): 3,
    Algorithm("tf32", math_type="tensor_core_converted"): 2,
    Algorithm("absent"): 1,
}


class Scripted(ClockedBackend):
    """Its algorithms take the given seconds, and have the faults that their names say."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds | {REFINED: seconds[Algorithm("quick")] / 2}

    def list_algorithms(self, conv):
        return list(SECONDS)

    def list_variants(self, conv, algorithm):
        return [REFINED] if algorithm.name == "quick" else []

    def declare_fusion(self, conv):
        return {algorithm.name: ALL_MAPS for algorithm in SECONDS}

    def emit_conv(self, conv, algorithm):
        if algorithm.name == "absent" or algorithm not in self.seconds:
            raise Unsupported("not here")
        if algorithm.name == "wrong":
            conv = conv.with_stores([Store(s.target, s.value * 1.001, s.reduce) for s in conv.stores])
        if algorithm.name == "idle":
            conv = conv.with_stores([])
        workspace = [Tensor((1000,), DType.uint8)] * (algorithm.name == "hungry")
        return [self.make_launch(conv, self.seconds[algorithm], workspace)]


def make_problem(pin=None):
    """A convolution with a prologue and an epilogue around it."""
    plain, fused = (cases.convolution("forward", SMALL, DType.float32, each) for each in (False, True))
    return ProblemSet([plain], {("", "forward"): Pin(pin)} if pin else {}, lambda: [fused]).problems[0]


@pytest.fixture
def scripted(winners, clock):
    def make(seconds=SECONDS, pin=None, **limits):
        return AlgorithmSelector(Scripted(seconds), DType.float32, AlgorithmLimits(**limits)), make_problem(
            pin
        )

    return make


def searched(selector, problem, budget=60):
    return search(selector, [problem], budget, lambda *_: None)[0]


def test_every_candidate_gets_a_row_that_says_what_became_of_it(scripted):
    result = searched(*scripted(workspace=999))
    assert {str(trial.choice.algorithm): trial.status for trial in result.trials} == {
        **dict.fromkeys(["direct", "quick", "quick tile=2"], "success"),
        **dict.fromkeys(["wrong", "idle"], "inaccurate"),
        **dict.fromkeys(["atomic", "tf32"], "not_allowed"),
        "hungry": "over_limit",
        "absent": "unsupported",
    }
    assert [trial.workspace for trial in result.trials[:3]] == [0, 0, 1000]


@pytest.mark.parametrize(
    ("settings", "budget", "winner"),
    [
        ({}, 60, "quick tile=2"),
        ({}, 0, "hungry"),
        ({"workspace": 0}, 0, "quick"),
        ({"deterministic": False}, 0, "atomic"),
        ({"math_type": "tensor_core_converted"}, 0, "tf32"),
        ({"pin": "direct"}, 60, "direct"),
        ({"seconds": dict.fromkeys(SECONDS, 9.7) | {Algorithm("direct"): 10}}, 0, "direct"),
    ],
)
def test_the_job_decides_who_may_win(scripted, settings, budget, winner):
    assert str(searched(*scripted(**settings), budget).winner.choice.algorithm) == winner


def test_a_fused_kernel_does_not_judge_itself(winners, clock):
    class WrongWhenFused(Scripted):
        fuses_untimed = False

        def emit_conv(self, conv, algorithm):
            return super().emit_conv(conv, Algorithm("wrong") if classify_conv(conv) else algorithm)

    result = searched(
        AlgorithmSelector(WrongWhenFused(SECONDS), DType.float32, AlgorithmLimits()), make_problem()
    )
    assert result.winner.fused == Fusion.NONE
    assert not any(trial.fused for trial in result.eligible)


def test_a_record_beats_the_cache_and_the_cache_the_heuristic(scripted, winners):
    selector, problem = scripted()
    default, tuned = Choice(Algorithm("direct"), ALL_MAPS), Choice(REFINED, Fusion.PROLOGUE | Fusion.GATHER)
    hungry = Choice(Algorithm("hungry"))
    assert selector.select(problem) == default
    selector.cache.save_winner(problem, tuned)
    assert selector.select(problem) == tuned and selector.select(problem, hungry) == hungry
    for impossible in (Choice(Algorithm("absent")), Choice(Algorithm("direct"), Fusion.FILTER_GRADIENT)):
        assert selector.select(problem, impossible) == tuned
    assert scripted(workspace=5)[0].select(problem, hungry) == default
    assert AlgorithmSelector(selector.backend, DType.float64, AlgorithmLimits()).select(problem) == default
    (entry,) = winners.rglob("*.json")
    entry.write_bytes(entry.read_bytes()[:-5])
    assert selector.select(problem) == default


def test_passes_of_one_shape_in_two_precisions_share_no_algorithm(scripted):
    """This happens with a dense layer in 16 bits and Muon's float32 products."""
    convs = [cases.mixed("forward", SMALL, dtype) for dtype in (DType.bfloat16, DType.float32)]
    selector, _ = scripted()
    narrow, wide = ProblemSet(convs, {}, list).problems
    selector.cache.save_winner(narrow, Choice(REFINED))
    assert (selector.cache.load_winner(narrow), selector.cache.load_winner(wide)) == (Choice(REFINED), None)


def test_a_pin_that_cannot_apply_is_refused(scripted):
    for settings, reason in [
        ({"pin": "typo"}, "not here"),
        ({"pin": "hungry", "workspace": 9}, "1000 bytes"),
    ]:
        selector, problem = scripted(**settings)
        with pytest.raises(InputError, match=f"{reason}.*Choose from direct, quick"):
            selector.select(problem)


def test_every_real_candidate_passes_its_check(device):
    """A candidate that fuses nothing runs the prologue and the epilogue as maps, and must agree too."""
    selector = AlgorithmSelector(
        open_backend(device), DType.float32, AlgorithmLimits(math_type="tensor_core_converted")
    )
    result = searched(selector, make_problem(), budget=0)
    assert {trial.status for trial in result.trials} <= {"success", "unsupported"}
    assert len(result.eligible) > 1


@pytest.mark.parametrize(("found", "error"), [(3.5, 0.5), (math.nan, math.inf)])
def test_a_device_compares_results_itself(device, found, error):
    result, expected = Tensor((40,), DType.float32), Tensor((40,), DType.float32)
    values = {result: [found, 7, *[-9] * 38], expected: [3, math.inf, *[-9] * 38]}
    comparison, backend = DeviceComparison(result, expected), open_backend(device)
    op = comparison.op
    runtime = Runtime(backend, [step := plan_program(Program([op], outputs=op.tensors), backend)])
    for tensor, array in values.items():
        runtime.write(tensor, array)
    runtime.link(step).run()
    assert comparison.read_relative_error(runtime) == error / 9 and np.isnan(runtime.read(result)).all()
