"""The CPU's convolution algorithms: their names, their templates, and which convolutions each can run."""

from __future__ import annotations

from dataclasses import asdict, replace

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.backends.cpu.heuristics import (
    WINOGRAD_TILE_SIZES,
    Heuristics,
    can_pair,
    is_worth_fusing,
    plan_winograd_tiling,
)
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import ALL_MAPS, Fusion
from cnnctl.graph.ops import Conv
from cnnctl.kernels.cpu.conv.axis import make_axes
from cnnctl.kernels.cpu.conv.depthwise import DepthwiseConv
from cnnctl.kernels.cpu.conv.direct import DirectConv, DirectFilterGradient
from cnnctl.kernels.cpu.conv.direct_amx import AmxConv, AmxFilterGradient
from cnnctl.kernels.cpu.conv.direct_bf16 import Bfloat16Conv, Bfloat16FilterGradient
from cnnctl.kernels.cpu.conv.fused_backward import DirectBackward, PairedBackward, WinogradBackward
from cnnctl.kernels.cpu.conv.im2col import Im2colConv, Im2colFilterGradient
from cnnctl.kernels.cpu.conv.paired_direct import PairedDirectConv, PairedDirectFilterGradient
from cnnctl.kernels.cpu.conv.scratch_tile import FEW_CHANNELS
from cnnctl.kernels.cpu.conv.space_to_depth import FoldedWinogradConv, FoldedWinogradFilterGradient, can_fold
from cnnctl.kernels.cpu.conv.template import ConvTemplate, Knobs
from cnnctl.kernels.cpu.conv.winograd import WinogradConv, WinogradFilterGradient
from cnnctl.kernels.cpu.conv.winograd_matrices import count_max_taps, count_subfilter_taps
from cnnctl.kernels.cpu.target import Target

# Each algorithm has one template for the forward pass and the data gradient, and one for the filter gradient.
TEMPLATES: dict[str, tuple[type[ConvTemplate], type[ConvTemplate]]] = {
    "direct": (DirectConv, DirectFilterGradient),
    "1x1": (DirectConv, DirectFilterGradient),
    "im2col": (Im2colConv, Im2colFilterGradient),
    "depthwise": (DepthwiseConv, DepthwiseConv),
    **dict.fromkeys(WINOGRAD_TILE_SIZES, (WinogradConv, WinogradFilterGradient)),
    "direct_bf16": (Bfloat16Conv, Bfloat16FilterGradient),
    "amx": (AmxConv, AmxFilterGradient),
}
ROUNDS_FILTERS = ("direct_bf16", "amx")  # Like a GPU's tensor cores, these round the filters to 16 bits.
Replacements = dict[type[ConvTemplate], type[ConvTemplate]]
# These replace the templates above for the knobs `paired` and `folded`, and for both backward passes.
PAIRED_TEMPLATES: Replacements = {
    DirectConv: PairedDirectConv,
    DirectFilterGradient: PairedDirectFilterGradient,
}
FOLDED_TEMPLATES: Replacements = {
    WinogradConv: FoldedWinogradConv,
    WinogradFilterGradient: FoldedWinogradFilterGradient,
}
FUSED_TEMPLATES: Replacements = {
    DirectConv: DirectBackward,
    PairedDirectConv: PairedBackward,
    WinogradConv: WinogradBackward,
}
DEFAULT_KNOBS = asdict(Knobs(cells=0))

MAX_DEPTHWISE_COLUMNS = 64  # A row of taps is unrolled.
MAX_DEPTHWISE_PHASES = 4  # In the data gradient, each phase of a stride needs accumulators of its own.
MAX_UNCUT_TAPS = 5  # Cutting so short a filter to fit a large Winograd tile costs more than the tile saves.
MAX_WINOGRAD_PRODUCTS = 400


def list_algorithms(conv: Conv, target: Target) -> list[Algorithm]:
    """List the supported algorithms with their default knobs, best estimate first, and then the others."""
    heuristics = Heuristics(conv, target)
    unsupported = [name for name in TEMPLATES if find_unsupported_reason(conv, name, target)]
    supported = [name for name in TEMPLATES if name not in unsupported]
    supported.sort(key=heuristics.estimate_cycles)
    if "1x1" in supported and not heuristics.should_pair("1x1"):
        supported.remove("direct")  # It would generate the same kernel.
    ranked = [_make_algorithm(name, heuristics.choose_knobs(name)) for name in supported]
    return ranked + [Algorithm(name) for name in unsupported]


def declare_fusion(conv: Conv) -> dict[str, Fusion]:
    """Every template runs any prologue and epilogue. Some also run both backward passes, where that pays."""
    both_passes = ALL_MAPS | Fusion.FILTER_GRADIENT
    return {name: both_passes if is_worth_fusing(conv, name) else ALL_MAPS for name in TEMPLATES}


def list_variants(conv: Conv, algorithm: Algorithm, target: Target) -> list[Algorithm]:
    """List other knobs that are worth timing: other sizes of pixel blocks and panels, and the other GEMM."""
    base, heuristics = _read_knobs(conv, algorithm, target), Heuristics(conv, target)
    variants = [replace(base, cells=base.cells * 2), replace(base, cells=max(1, base.cells // 2))]
    if algorithm.name not in ("depthwise", "amx"):
        widths = heuristics.panel_widths
        variants += [replace(base, vectors=vectors) for vectors in widths if vectors != base.vectors]
    if target.is_amd and can_pair(conv, algorithm.name):
        variants.insert(0, heuristics.choose_knobs(algorithm.name, paired=not base.paired))
    return [_make_algorithm(algorithm.name, knobs) for knobs in variants]


def _make_algorithm(name: str, knobs: Knobs) -> Algorithm:
    """Describe an algorithm by its name and by those knobs that differ from their defaults."""
    changed = [(knob, value) for knob, value in asdict(knobs).items() if value != DEFAULT_KNOBS[knob]]
    return Algorithm(name, tuple(changed), math_type="tensor_core" if name in ROUNDS_FILTERS else "fma")


def _read_knobs(conv: Conv, algorithm: Algorithm, target: Target) -> Knobs:
    """Return an algorithm's knobs. One that has only a name, as a pinned one may, gets the default knobs."""
    given = dict(algorithm.knobs)
    if unknown := given.keys() - DEFAULT_KNOBS.keys():
        raise Unsupported(f"it has no knob {', '.join(sorted(unknown))}")
    return Knobs(**given) if given else Heuristics(conv, target).choose_knobs(algorithm.name)


def make_template(conv: Conv, algorithm: Algorithm, target: Target, threads: int) -> ConvTemplate:
    """Return the template that generates an algorithm's kernels for this pass, or raise `Unsupported`."""
    if reason := find_unsupported_reason(conv, algorithm.name, target):
        raise Unsupported(reason)
    knobs = _read_knobs(conv, algorithm, target)
    if max(knobs.rows, knobs.columns) > WINOGRAD_TILE_SIZES.get(algorithm.name, 1):
        raise Unsupported("its knobs ask for a larger tile than it has")
    if knobs.paired and not can_pair(conv, algorithm.name):
        raise Unsupported("its products cannot be paired")
    template = TEMPLATES[algorithm.name][conv.kind == "backward_filter"]
    if knobs.paired:
        template = PAIRED_TEMPLATES.get(template, template)
    if knobs.folded:
        if template not in FOLDED_TEMPLATES or not can_fold(conv):
            raise Unsupported("its pixels cannot be folded into channels")
        template = FOLDED_TEMPLATES[template]
    if conv.filter_gradient:
        template = FUSED_TEMPLATES.get(template, template)
    return template(conv, target, threads, knobs)


def find_unsupported_reason(conv: Conv, name: str, target: Target) -> str | None:
    """Return why the named algorithm cannot run a convolution, or None if it can."""
    if name not in TEMPLATES:
        return f"the CPU's algorithms are {', '.join(TEMPLATES)}"
    if name in WINOGRAD_TILE_SIZES:
        return _find_winograd_reason(conv, name)
    g, is_data_gradient = conv.geometry, conv.kind == "backward_data"
    match name:
        case "1x1" if g.kernel != (1, 1):
            return "the kernel is not 1x1"
        case "depthwise" if not g.groups == g.in_channels == g.out_channels:
            return "it needs one filter per channel"
        case "depthwise" if g.kernel[1] > MAX_DEPTHWISE_COLUMNS:
            return f"the kernel has more than {MAX_DEPTHWISE_COLUMNS} columns"
        case "depthwise" if is_data_gradient and max(g.stride) > MAX_DEPTHWISE_PHASES:
            return f"its data gradient needs a stride of at most {MAX_DEPTHWISE_PHASES}"
        case "im2col" if g.groups > 1 or g.kernel == (1, 1):
            return "it needs one group, and a kernel larger than 1x1"
        case "im2col" if is_data_gradient and max(g.stride) > 1:
            return "its data gradient needs a stride of 1"
        case "direct_bf16" if conv.storage is not DType.bfloat16 or not target.has_bfloat16:
            return "it needs precision: bfloat16, and a processor with AVX-512 BF16"
        case "amx" if conv.storage is not DType.bfloat16 or not target.has_amx:
            return "it needs precision: bfloat16, and a processor with AMX"
        case "amx" if (g.in_channels if is_data_gradient else g.out_channels) <= FEW_CHANNELS:
            return f"it needs a result of more than {FEW_CHANNELS} channels"
        case "direct_bf16" | "amx" if g.groups > 1:
            return "it needs one group"
    return None


def _find_winograd_reason(conv: Conv, name: str) -> str | None:
    g, axes = conv.geometry, make_axes(conv, use_space_to_batch=True)
    if g.kernel == (1, 1):
        return "it needs a kernel larger than 1x1"
    if any(axis.stride * axis.dilation > 2 for axis in axes):
        return "it needs a stride of 1, or a stride of 2 with no dilation"
    if g.groups > 1 and g.in_channels // g.groups < 4:
        return "it needs at least 4 input channels in each group"
    taps = max(map(count_subfilter_taps, axes))
    cuts_short_filter = count_max_taps(WINOGRAD_TILE_SIZES[name]) < taps <= MAX_UNCUT_TAPS
    if cuts_short_filter or plan_winograd_tiling(conv, name).products > MAX_WINOGRAD_PRODUCTS:
        return "the kernel is too large for this tile"
    return None
