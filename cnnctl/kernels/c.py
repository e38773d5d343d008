"""Prints a kernel as CUDA C++ or as OpenCL C. `dialects` has all that differs between the two.

The output is in static single assignment form: each operation gets a line and a name, such as
`const float t7 = t5 * t6;`. A GPU thread computes on scalars, so each lane of a vector gets a name of its
own. Only loads and stores stay vectors, as wide as their alignment allows, up to 16 bytes.

A 16-bit float is only ever stored, never computed with. It is kept as a `ushort`, two neighbours move as one
32-bit word, and the dialect's prelude converts them to and from float32.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, walk
from cnnctl.graph.maths import COMPOSITES
from cnnctl.kernels.dialects import Dialect
from cnnctl.kernels.gpu.language import HALF_TYPES, MAX_ACCESS_BYTES, GpuKernel, ReadBlocks
from cnnctl.kernels.language import (
    Array,
    Barrier,
    Call,
    If,
    Kernel,
    Loop,
    Pointer,
    Read,
    Statement,
    Variable,
    Write,
)
from cnnctl.kernels.offsets import find_known_divisor, simplify_offset

MAX_UNROLLED_LINES = 400  # A loop with a longer body is not unrolled.
MAX_UNROLLED_ITERATIONS = 16  # A loop with more iterations is unrolled only in part.

# fmt: off
VALUE_TYPES = {
    DType.bool: "bool", DType.uint8: "uchar", DType.uint16: "ushort", DType.int32: "int",
    DType.uint32: "uint", DType.float32: "float", DType.float64: "double",
}
STORAGE_TYPES = {**VALUE_TYPES, DType.bool: "uchar", **dict.fromkeys(HALF_TYPES, "ushort")}
OPERATORS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "floordiv": "{} / {}",
    "mod": "{} % {}", "neg": "-{}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "shl": "{} << {}",
    "shr": "{} >> {}", "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "select": "{} ? {} : {}",
    "max": "{0} < {1} ? {1} : {0}", "min": "{0} > {1} ? {1} : {0}",
    "round_bfloat16": "low_bfloat16(to_bfloat16s({}, 0.0f))",
    "round_float16": "low_float16(to_float16s({}, 0.0f))",
}
# fmt: on
INTEGER_FUNCTIONS = {"abs": "{0} < 0 ? -{0} : {0}"}


def print_c(kernel: Kernel, name: str, dialect: Dialect, alignments: Sequence[int]) -> str:
    """Return the kernel as one function, which must come after the dialect's prelude.

    `alignments` gives the alignment of each argument in bytes.
    """
    arguments = [array for array in kernel.arrays if array.space == "argument"]
    printer = _Printer(kernel, dialect, dict(zip(arguments, alignments)))
    printer.print_block(kernel.body)

    parameters = ", ".join(printer.format_array(dialect.parameter, array) for array in arguments)
    group = dialect.group.format(threads=kernel.threads)
    may_fill = isinstance(kernel, GpuKernel) and kernel.may_fill_registers
    head = dialect.head.format(name=name, threads=kernel.threads, one_group=", 1" if may_fill else "")
    lines = [
        f"{head}({parameters}) {{",
        *printer.declare_arrays(kernel),
        f"const {printer.types[DType.index]} group = {group}, thread = {dialect.thread};",
        *(f"{printer.types[v.dtype]} {', '.join(_name_registers(v))};" for v in kernel.variables),
        *printer.lines,
        "}\n",
    ]
    return "\n".join(line for line in lines if line)


class _Access(NamedTuple):
    """One load or store instruction."""

    lvalue: str
    type_name: str  # This is a scalar type, or a vector type such as float4.
    components: int
    is_paired: bool  # If this is true, each component is a word with two 16-bit floats.


class _Printer:
    def __init__(self, kernel: Kernel, dialect: Dialect, alignments: dict[Array, int]) -> None:
        self.dialect, self.alignments = dialect, alignments
        # GPUs emulate 64-bit integers, so an index has 32 bits if it can. The limit leaves a margin, because
        # a position may overshoot before it is masked.
        largest = max(kernel.groups * kernel.threads, *(array.size for array in kernel.arrays))
        self.types = {**VALUE_TYPES, DType.index: "int" if largest < 1 << 30 else "int64"}
        targets = [each.target for each in _walk_statements(kernel.body) if isinstance(each, Write)]
        self.written = {target.array for target in targets if isinstance(target, Pointer)}
        self.lines: list[str] = []
        self._names: dict[Expr, list[str]] = {}  # Each expression that is in scope has a name for each lane.
        self._numbers = itertools.count()

    def format_array(self, pattern: str, array: Array) -> str:
        qualifier = "const " if array.space == "argument" and array not in self.written else ""
        return pattern.format(type=qualifier + STORAGE_TYPES[array.dtype], name=array.name, size=array.size)

    def declare_arrays(self, kernel: Kernel) -> Iterator[str]:
        """The arrays of overlays are pointers into one array of bytes."""
        patterns = {
            "argument": self.dialect.pointer,
            "shared": self.dialect.shared,
            "private": "{type} {name}[{size}];",
        }
        starts = kernel.overlay_starts if isinstance(kernel, GpuKernel) else {}
        if isinstance(kernel, GpuKernel) and starts:
            yield self.dialect.shared.format(type="uchar", name="overlays", size=kernel.overlay_bytes)
        for array in kernel.arrays:
            if array in starts:
                pointer = f"{self.dialect.shared_space}{STORAGE_TYPES[array.dtype]} *"
                yield f"{pointer}const {array.name} = ({pointer})(overlays + {starts[array]});"
            else:
                yield self.format_array(patterns[array.space], array)

    # These methods print statements.

    def print_block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case ReadBlocks(result, Pointer() as row, transposed):
                    function = "load_blocks_transposed" if transposed else "load_blocks"
                    self._names[result] = self._define_components("uint4", self._print_call(function, [row]))
                case Call(function, arguments):
                    self.lines.append(f"{self._print_call(function, arguments)};")
                case Read(result, Variable() as variable):
                    type_name = self.types[result.dtype]
                    self._names[result] = [self._define(type_name, r) for r in _name_registers(variable)]
                case Read(result, Pointer() as source):
                    self._names[result] = self._print_load(source, result)
                case Write(Variable() as variable, value, lanes):
                    for register, name in zip(_name_registers(variable), self._print_lanes(value, lanes)):
                        self.lines.append(f"{register} = {name};")
                case Write(Pointer() as target, value, lanes):
                    self._print_store(target, value, lanes)
                case Barrier():
                    self.lines.append(self.dialect.barrier)
                case Loop():
                    self._print_loop(statement)
                case If(condition, body):
                    with self._open_scope(f"if ({self._print_scalar(condition)})"):
                        self.print_block(body)

    def _print_call(self, function: str, arguments: Sequence[Pointer | Expr]) -> str:
        texts = [
            f"&{each.array.name}[{self._print_scalar(simplify_offset(each.offset))}]"
            if isinstance(each, Pointer)
            else self._print_scalar(each)
            for each in arguments
        ]
        return f"{function}({', '.join(texts)})"

    @contextlib.contextmanager
    def _open_scope(self, head: str) -> Iterator[None]:
        """Names that are defined inside the braces are forgotten at their end."""
        outer_names = dict(self._names)
        self.lines.append(f"{head} {{")
        yield
        self.lines.append("}")
        self._names = outer_names

    def _print_loop(self, loop: Loop) -> None:
        """An innermost loop is unrolled, so that the loads of several iterations are in flight at once."""
        i, start, stop = loop.counter.attr, self._print_scalar(loop.start), self._print_scalar(loop.stop)
        head = f"for ({self.types[DType.index]} {i} = {start}; {i} < {stop}; {i} += {loop.step})"
        first_line = len(self.lines)
        with self._open_scope(head):
            self.print_block(loop.body)
        is_innermost = not any(isinstance(each, Loop | Barrier) for each in _walk_statements(loop.body))
        if loop.unroll:
            self.lines.insert(first_line, f"#pragma unroll {loop.unroll}")
        elif is_innermost and len(self.lines) - first_line <= MAX_UNROLLED_LINES:
            has_fixed_bounds = loop.start.op == loop.stop.op == "const"
            is_short = has_fixed_bounds and loop.stop.attr <= MAX_UNROLLED_ITERATIONS * loop.step
            self.lines.insert(first_line, "#pragma unroll" if is_short else self.dialect.partial_unroll)

    # These methods print loads and stores.

    def _split_access(self, pointer: Pointer, elements: int) -> Iterator[_Access]:
        """Cover so many elements with the widest instructions that are certain to be aligned."""
        array, offset = pointer.array, self._print_scalar(simplify_offset(pointer.offset))
        alignment = self.alignments.get(array, MAX_ACCESS_BYTES) // array.dtype.itemsize
        max_width = 8 if array.dtype in HALF_TYPES else 4
        if array.space == "private":
            max_width = 1
        width = math.gcd(elements, alignment, find_known_divisor(pointer.offset), max_width)

        is_paired = array.dtype in HALF_TYPES and width > 1
        components = width // 2 if is_paired else width
        type_name = "uint" if is_paired else STORAGE_TYPES[array.dtype]
        if components > 1:
            type_name += str(components)
        space = self.dialect.shared_space if array.space == "shared" else self.dialect.global_space
        qualifier = "" if array in self.written else "const "
        for first in range(0, elements, width):
            element = f"{array.name}[{offset} + {first}]" if first else f"{array.name}[{offset}]"
            lvalue = element if width == 1 else f"*({space}{qualifier}{type_name} *)&{element}"
            yield _Access(lvalue, type_name, components, is_paired)

    def _print_load(self, pointer: Pointer, result: Expr) -> list[str]:
        dtype, as_words = pointer.array.dtype, _moves_as_words(pointer, result)
        lanes = []
        for access in self._split_access(pointer, 2 * result.lanes if as_words else result.lanes):
            assert access.is_paired or not as_words
            for component in self._define_components(access.type_name, access.lvalue):
                if as_words or dtype not in HALF_TYPES:
                    lanes.append(component)
                elif access.is_paired:
                    lanes += [f"low_{dtype.name}({component})", f"high_{dtype.name}({component})"]
                else:
                    lanes.append(f"low_{dtype.name}({component})")
        type_name = self.types[DType.uint32 if as_words else dtype.widened]
        return [self._define(type_name, lane) for lane in lanes]

    def _print_store(self, pointer: Pointer, value: Expr, lanes: int) -> None:
        dtype, as_words = pointer.array.dtype, _moves_as_words(pointer, value)
        remaining = iter(self._print_lanes(value, lanes))

        def take_component(is_paired: bool) -> str:
            if as_words:
                assert is_paired
                return next(remaining)
            if is_paired:
                return f"to_{dtype.name}s({next(remaining)}, {next(remaining)})"
            scalar = f"to_{dtype.name}s({next(remaining)}, 0.0f)" if dtype in HALF_TYPES else next(remaining)
            return f"({STORAGE_TYPES[dtype]}){scalar}"

        for access in self._split_access(pointer, 2 * lanes if as_words else lanes):
            text = ", ".join([take_component(access.is_paired) for _ in range(access.components)])
            if access.components > 1:
                text = self.dialect.vector.format(type=access.type_name, parts=text)
            self.lines.append(f"{access.lvalue} = {text};")

    # These methods print expressions. Each returns the names under which the values can be used.

    def _define(self, type_name: str, text: str) -> str:
        name = f"t{next(self._numbers)}"
        self.lines.append(f"const {type_name} {name} = {text};")
        return name

    def _define_components(self, type_name: str, text: str) -> list[str]:
        """The name of a vector type ends in its number of components, as in float4."""
        name = self._define(type_name, text)
        if not type_name[-1].isdigit():
            return [name]
        return [f"{name}.{field}" for field in "xyzw"[: int(type_name[-1])]]

    def _print_scalar(self, expr: Expr) -> str:
        return self._print_lanes(expr, 1)[0]

    def _print_lanes(self, root: Expr, lanes: int) -> list[str]:
        """Print whatever part of the expression is not yet in scope. A scalar is repeated for all lanes."""
        if root not in self._names:
            for expr in walk([root], skip=self._names.__contains__):
                self._names[expr] = self._print_primitive(expr)
        return self._names[root] * (lanes // root.lanes)

    def _print_primitive(self, expr: Expr) -> list[str]:
        match expr.op:
            case "const":
                return [_format_constant(expr)]
            case "name":
                return [expr.attr]
            case "vector":
                return [self._print_scalar(arg) for arg in expr.args]
            case "mma":
                operands = ", ".join(name for arg in expr.args for name in self._names[arg])
                return self._define_components("float4", f"mma_{expr.attr.name}({operands})")
            case "unpack":
                words, name = self._names[expr.args[0]], expr.attr.name
                return [
                    self._define("float", f"{half}_{name}({w})") for w in words for half in ("low", "high")
                ]
            case op if op in COMPOSITES:
                return self._print_lanes(COMPOSITES[op](expr.args[0]), expr.lanes)
            case "shuffle":
                lanes = [name for arg in expr.args for name in self._names[arg]]
                return [lanes[pick] for pick in expr.attr]
        pattern = self._get_pattern(expr)
        arguments = [self._print_lanes(arg, expr.lanes) for arg in expr.args]
        return [self._define(self.types[expr.dtype], pattern.format(*lane)) for lane in zip(*arguments)]

    def _get_pattern(self, expr: Expr) -> str:
        """Return the format string of an elementwise primitive."""
        op, type_name = expr.op, self.types[expr.dtype]
        if op == "cast":
            return f"({type_name}){{}}"
        if op == "bitcast":
            return f"as_{type_name}({{}})"
        if op in ("floordiv", "mod") and type_name == "int":
            # The operands are never negative, and unsigned division is cheaper.
            return "(uint)" + OPERATORS[op]
        if op in OPERATORS:
            return OPERATORS[op]
        if not is_float(expr.dtype):
            return INTEGER_FUNCTIONS[op]
        function = "fabs" if op == "abs" else op
        suffix = self.dialect.float32_suffix if expr.dtype is DType.float32 else ""
        return f"{function}{suffix}({', '.join(['{}'] * len(expr.args))})"


def _name_registers(variable: Variable) -> list[str]:
    return [f"{variable.name}_{lane}" for lane in range(variable.lanes)]


def _format_constant(expr: Expr) -> str:
    if is_float(expr.dtype):
        with np.errstate(over="ignore"):
            value = float(np.dtype(expr.dtype.name).type(expr.attr))
        if not math.isfinite(value):  # C has no literal for these, so they are written by their bits.
            return f"({VALUE_TYPES[expr.dtype]})as_float({np.float32(value).view(np.uint32):#x}u)"
        text = f"{value!r}f" if expr.dtype is DType.float32 else repr(value)
    else:
        text = f"{expr.attr}u" if expr.dtype is DType.uint32 else str(expr.attr)
    return f"({text})" if text.startswith("-") else text


def _moves_as_words(pointer: Pointer, value: Expr) -> bool:
    """Tell whether pairs of 16-bit floats are moved as raw words, without being converted."""
    return pointer.array.dtype in HALF_TYPES and value.dtype is DType.uint32


def _walk_statements(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Loop | If):
            yield from _walk_statements(statement.body)
