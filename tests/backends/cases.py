"""One list of ops that every back end must run as the reference does, and the harness that checks it."""

import math
from dataclasses import replace

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np

from cnnctl.backends.base import Address, Algorithm, Unsupported
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.compiler.lowering import lower_with_copies
from cnnctl.graph import maths
from cnnctl.graph.batch import Batch
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import indices
from cnnctl.graph.fusion import Fusion
from cnnctl.graph.ops import Conv, Geometry, Map, Store, conv_result
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.c import print_c
from cnnctl.kernels.dialects import CUDA

GUARD = 256  # This many bytes on each side of a tensor must not be written.
TOLERANCE = {DType.float16: 2e-3, DType.bfloat16: 1e-2, DType.float32: 1e-4, DType.float64: 1e-11}
PASSES = ("forward", "backward_data", "backward_filter")

GEOMETRIES = {
    "3x3": Geometry(3, (9, 11), 10, 50, (3, 3), padding=(1, 1)),
    "first layer": Geometry(2, (15, 14), 3, 24, (7, 7), (2, 2), (3, 3)),
    "5x5 on grey": Geometry(5, (12, 12), 1, 20, (5, 5)),
    "strided": Geometry(2, (10, 7), 16, 32, (3, 3), (2, 2), (1, 1)),
    "strided 1x1": Geometry(3, (7, 8), 50, 10, (1, 1), (2, 2)),
    "dense": Geometry(70, (1, 1), 600, 130, (1, 1)),
    "dilated": Geometry(2, (13, 9), 5, 1, (3, 2), (2, 3), (4, 0), (2, 3)),
    "grouped": Geometry(2, (6, 6), 12, 30, (3, 3), padding=(1, 1), groups=3),
    "depthwise": Geometry(3, (11, 10), 20, 20, (3, 3), (2, 1), (1, 1), groups=20),
}


def convolution(kind, geometry, dtype, fused):
    """Build one pass. If `fused`, it has the prologue and epilogue of a pass between two batch norms."""
    a, b, out = (Tensor(shape, dtype) for shape in geometry.shapes(kind))
    conv = Conv.plain(kind, geometry, a, b, out)
    if not fused:
        return conv

    def normalised(x):
        scale, shift = (Tensor(x.shape[3:], dtype).over(x.shape) for _ in range(2))
        return maths.maximum(x.over(x.shape) * scale + shift, 0)

    if kind == "backward_filter":
        return Conv(kind, geometry, (normalised(a), normalised(b)), conv.epilogue)
    y = conv_result(dtype.widened) + Tensor(out.shape, dtype).over(out.shape)
    square = maths.where(indices(out.shape)[0] < 2, y * y, 0).to(DType.float64)
    stores = (Store(out, y), Store(Tensor(out.shape[3:], DType.float64), square, "sum"))
    return Conv(kind, geometry, (normalised(a), conv.operands[1]), Map(out.shape, stores))


def mixed(kind, geometry, dtype):
    """Build a mixed-precision pass: feature maps have `dtype`, while filters and their gradient are wide."""
    types = [dtype, dtype, dtype.widened] if kind == "backward_filter" else [dtype, dtype.widened, dtype]
    return Conv.plain(kind, geometry, *map(Tensor, geometry.shapes(kind), types))


def between_norms(kind, geometry, dtype, extra=False):
    """Build a mixed-precision pass with all that training fuses.

    With `extra`, a forward pass also saves its operand, and a backward_data pass has the filter gradient.
    """
    conv, wide = mixed(kind, geometry, dtype), dtype.widened

    def per_channel(shape):
        return Tensor(shape[3:], wide).over(shape)

    x_shape, y_shape = geometry.input_shape, geometry.output_shape
    x = maths.maximum(Tensor(x_shape, dtype).over(x_shape) * per_channel(x_shape) + per_channel(x_shape), 0)
    gradient, y = (Tensor(y_shape, dtype).over(y_shape) for _ in range(2))
    dy = gradient + maths.where(indices(y_shape)[0] < 1, y * per_channel(y_shape) + 1, 0)
    if kind == "backward_filter":
        return replace(conv, operands=(x, dy))
    result, (out,) = conv_result(wide), conv.writes
    value = result if kind == "forward" else result * x
    sums = [Store(Tensor(out.shape[3:], wide), value * value, how) for how in ("sum", "max")]
    operands = (x if kind == "forward" else dy, conv.operands[1])
    conv = replace(conv, operands=operands).with_stores([Store(out, value), *sums])
    filter_gradient = replace(mixed("backward_filter", geometry, dtype), operands=(x, dy))
    if kind == "forward":
        return replace(conv, saved_operand=Tensor(x_shape, dtype)) if extra else conv
    return replace(conv, filter_gradient=filter_gradient) if extra else conv


def _pointwise(formula, shape=(3, 37)):
    def build(dtype):
        x = Tensor(shape, dtype).over(shape)
        return Map(shape, (Store(Tensor(shape, dtype), formula(x)),))

    return build


def _reduction(how, shape, to):
    def build(dtype):
        x = Tensor(shape, dtype).over(shape)
        return Map(shape, (Store(Tensor(to, dtype.widened), x * x, how), Store(Tensor(shape, dtype), -x)))

    return build


def _concatenation(dtype):
    a, b, (n, c) = Tensor((5, 11), dtype), Tensor((5, 18), dtype), indices((5, 29))
    value = maths.where(c < 11, a.at(n, maths.minimum(c, 10)), b.at(n, maths.maximum(c - 11, 0)))
    return Map((5, 29), (Store(Tensor((5, 29), dtype), value),))


def _gather(dtype):
    shape = (4, 6, 9, 1)
    images, rows, (n, h, w, c) = Tensor((8, 6, 9, 1), DType.uint8), Tensor((4,), DType.int32), indices(shape)
    value = images.at(rows.at(n), h, 8 - w, c).to(dtype.widened) / 255
    return Map(
        shape,
        (Store(Tensor(shape, dtype), value), Store(Tensor(shape, DType.uint8), (h * w).to(DType.int32))),
    )


def _random_numbers(dtype):
    batch, (n, c) = Batch(*(Tensor((), DType.int32) for _ in range(4))), indices((9, 21))
    return Map((9, 21), (Store(Tensor((9, 21), dtype), batch.uniform("stream", n, c, dtype.widened)),))


MAPS = {
    "exp": _pointwise(lambda x: maths.exp(3 * x)),
    "log": _pointwise(lambda x: maths.log(abs(x) * 100)),
    "tanh": _pointwise(lambda x: maths.tanh(4 * x)),
    "sigmoid": _pointwise(lambda x: maths.sigmoid(8 * x)),
    "gelu": _pointwise(lambda x: maths.gelu(3 * x)),
    "erf": _pointwise(lambda x: maths.erf(2 * x)),
    "trigonometry": _pointwise(lambda x: maths.sin(x) - maths.cos(x) / maths.sqrt(2 + x * x)),
    "steps": _pointwise(lambda x: maths.floor(x) + maths.sign(x) * maths.clamp(x, -0.5, 1)),
    "scalar": _pointwise(lambda x: -x, ()),
    "long": _pointwise(lambda x: x * x + 1, (50021,)),
    "channel sums": _reduction("sum", (7, 23, 19, 10), (10,)),
    "spatial sums": _reduction("sum", (3, 30, 31, 17), (3, 1, 1, 17)),
    "group sums": _reduction("sum", (2, 25, 3, 5), (2, 1, 3, 1)),
    "row maxima": _reduction("max", (33, 1, 1, 1001), (33, 1, 1, 1)),
    "total": _reduction("sum", (70001,), ()),
    "concatenation": _concatenation,
    "gather": _gather,
    "random numbers": _random_numbers,
}


def print_cuda(launch):
    return print_c(launch.kernel.trace(), "k", CUDA, [16] * len(launch.tensors))


def random_inputs(op, seed=0):
    rng = np.random.default_rng(seed)
    inputs = {}
    for tensor in op.reads:
        values = (
            rng.standard_normal(tensor.shape) if is_float(tensor.dtype) else rng.integers(1, 8, tensor.shape)
        )
        inputs[tensor] = values.astype(tensor.dtype.name)
    return inputs


def execute(backend, op, inputs, algorithm=None):
    """Run an op on a back end, and return what it wrote as flat arrays.

    Every tensor except the inputs starts as NaN, and lies between guard bytes that must stay untouched.
    """
    launches = lower_with_copies(backend, op, algorithm) if isinstance(op, Conv) else backend.lower_map(op)
    roots = dict.fromkeys(tensor.root for launch in launches for tensor in launch.tensors)
    buffers = {root: backend.allocate(root.nbytes + 2 * GUARD) for root in roots}
    for root, buffer in buffers.items():
        backend.write(Address(buffer, 0), np.full(root.nbytes + 2 * GUARD, 255, np.uint8))
        if root in inputs:
            backend.write(Address(buffer, GUARD), np.ravel(inputs[root]).view(np.uint8))
    backend.link(launches, lambda t: Address(buffers[t.root], GUARD + t.byte_offset)).run()
    contents = {
        root: backend.read(Address(buffer, 0), root.nbytes + 2 * GUARD) for root, buffer in buffers.items()
    }
    for root, content in contents.items():
        assert (content[:GUARD] == 255).all() and (content[-GUARD:] == 255).all(), f"wrote outside {root}"
    return [contents[target][GUARD:-GUARD].view(target.dtype.name) for target in op.writes]


class Reference(ReferenceBackend):
    def declare_fusion(self, conv):
        return {"direct": ~Fusion.NONE}


def check(backend, op, dtype, algorithms=(None,)):
    """Compare each supported algorithm with the reference back end, and return how many were compared."""
    inputs, reference, checked = random_inputs(op), Reference(), 0
    expected = execute(reference, op, inputs, Algorithm("direct"))
    for algorithm in algorithms:
        try:
            results = execute(backend, op, inputs, algorithm)
        except Unsupported:
            continue
        is_tf32 = algorithm and algorithm.math_type == "tensor_core_converted"
        tolerance = TOLERANCE[
            DType.float16 if is_tf32 else dtype
        ]  # TF32 has the ten mantissa bits of float16.
        for result, wanted in zip(results, expected):
            error = abs(result.astype(float) - wanted).max() / max(float(abs(wanted).max()), math.ulp(0))
            assert error <= tolerance, f"{algorithm}: relative error {error:.1e}"
        checked += 1
    return checked
