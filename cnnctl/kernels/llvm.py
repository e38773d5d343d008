"""Prints a kernel as LLVM IR.

The entry point is `void NAME(ptr arguments, ptr scratch, i64 group)`, where `arguments` lists the
addresses of the argument arrays and `scratch` holds the shared ones. No fast-math flag is set, so
the optimiser changes no result.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, const, split_constant, walk
from cnnctl.graph.maths import COMPOSITES
from cnnctl.kernels.bfloat16 import EMULATIONS, round_to_bits
from cnnctl.kernels.cpu.target import CACHE_LINE, Target
from cnnctl.kernels.language import (
    Array,
    If,
    Intrinsic,
    Kernel,
    Loop,
    Pointer,
    Prefetch,
    Read,
    Routine,
    Statement,
    Variable,
    Write,
)
from cnnctl.kernels.polynomials import POLYNOMIALS
from cnnctl.kernels.sizes import round_up

# These stop LLVM from inlining routines, from turning loops into memcpy, and from splitting 512-bit vectors.
ATTRIBUTES = 'attributes #0 = { noinline nounwind "no-builtins" "min-legal-vector-width"="512" }'

# fmt: off
TYPES = {
    DType.bool: "i1", DType.uint8: "i8", DType.uint16: "i16", DType.int32: "i32", DType.uint32: "i32",
    DType.index: "i64", DType.bfloat16: "i16", DType.float32: "float", DType.float64: "double",
}
# In a comparison, {} stands for the letter that says whether the integers are signed.
INTEGER_OPCODES = {
    "add": "add", "sub": "sub", "mul": "mul", "floordiv": "udiv", "mod": "urem", "and": "and", "or": "or",
    "xor": "xor", "shl": "shl", "shr": "lshr", "lt": "icmp {}lt", "le": "icmp {}le", "eq": "icmp eq",
}
FLOAT_OPCODES = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq",
}
INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "abs": "fabs", "floor": "floor"}
# fmt: on
ANY_TARGET = Target(triple="", cpu="generic", features="")
PAIR_LANES = 16  # The instructions for pairs of bfloat16 numbers are used on 512-bit vectors only.
UNSIGNED = (DType.bool, DType.uint8, DType.uint16, DType.uint32)
PREFETCH_HINTS = ["i32 0", "i32 3", "i32 1"]  # These mean: for reading, into all cache levels, and as data.


def lay_out_scratch(kernel: Kernel) -> tuple[dict[Array, int], int]:
    """Return the byte offset of each shared array in scratch memory, and the total number of bytes."""
    offsets, end = {}, 0
    for array in kernel.arrays:
        if array.space == "shared":
            offsets[array] = end
            end += round_up(array.size * array.dtype.itemsize, CACHE_LINE)
    return offsets, end


def print_llvm(kernel: Kernel, name: str, target: Target = ANY_TARGET) -> str:
    """Return an LLVM module whose entry point finds the kernel's arrays, and then calls the kernel's body.

    The module may use instructions that only `target` has. Without a target, it compiles for any processor.
    """
    entry = _Function(_Module(target))
    arguments = [array for array in kernel.arrays if array.space == "argument"]
    for slot, array in enumerate(arguments):
        address = entry.emit(f"getelementptr ptr, ptr %arguments, i64 {slot}")
        entry.lines.append(f"%{array.name} = load ptr, ptr {address}")
    for array, offset in lay_out_scratch(kernel)[0].items():
        entry.lines.append(f"%{array.name} = getelementptr i8, ptr %scratch, i64 {offset}")
    entry.emit_routine(kernel.body)
    head = f"define void @{name}(ptr %arguments, ptr %scratch, i64 %group) nounwind {{"
    rest = [*entry.module.functions, *sorted(entry.module.declarations), ATTRIBUTES]
    return "\n".join([head, *entry.lines, "ret void\n}", *rest])


def _format_type(dtype: DType, lanes: int) -> str:
    return TYPES[dtype] if lanes == 1 else f"<{lanes} x {TYPES[dtype]}>"


def _format_alloca(local: Array | Variable) -> str:
    """Return the instruction that puts a private array or a variable on the stack.

    LLVM later moves the variables into registers, so this printer needs no phi nodes for them.
    """
    if isinstance(local, Variable):
        return f"%{local.name} = alloca {_format_type(local.dtype, local.lanes)}"
    return f"%{local.name} = alloca [{local.size} x {TYPES[local.dtype]}], align {CACHE_LINE}"


def _format_constant(expr: Expr) -> str:
    """Spell a constant. LLVM wants a float as the bits of a double that the float's type can hold exactly."""
    if not is_float(expr.dtype):
        return str(expr.attr)
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(expr.dtype.name).type(expr.attr))
    return "0x" + struct.pack(">d", rounded).hex()


def _choose_cast(source: DType, target: DType) -> str:
    """Return the opcode that converts a value from one type to another."""
    if is_float(source) and is_float(target):
        return "fpext" if target > source else "fptrunc"
    if is_float(source):
        return "fptoui" if target in UNSIGNED else "fptosi"
    if is_float(target):
        return "uitofp" if source in UNSIGNED else "sitofp"
    if TYPES[source] == TYPES[target]:
        return "bitcast"
    if target.itemsize < source.itemsize:
        return "trunc"
    return "zext" if source in UNSIGNED else "sext"


@dataclass
class _Module:
    """The text of the functions and declarations that have been printed so far."""

    target: Target
    functions: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)


class _Function:
    """Prints the body of one function into `lines`. A method that emits a value returns its LLVM operand."""

    def __init__(self, module: _Module) -> None:
        self.module = module
        self.lines: list[str] = []
        # These two are ordered sets, from which the function's parameters and stack slots are made.
        self.used_storage: dict[Array | Variable, None] = {}
        self.captured_values: dict[Expr, None] = {}
        self._operands: dict[Expr, str] = {}  # These expressions have been emitted, and can be reused.
        self._numbers = itertools.count()

    def emit(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%t{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_call(self, return_type: str, function: str, arguments: Sequence[str]) -> str:
        """Declare an intrinsic or a C function, and call it. Each argument is a type and an operand."""
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments]
        self.module.declarations.add(f"declare {return_type} @{function}({', '.join(types)}) nounwind")
        call = f"call {return_type} @{function}({', '.join(arguments)})"
        if return_type != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    # The methods below print statements.

    def emit_block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Read(result, source):
                    self._operands[result] = self.emit_read(source, result.lanes)
                case Write(target, value, lanes, nontemporal):
                    self.emit_write(target, value, lanes, nontemporal)
                case Prefetch(source):
                    address = f"ptr {self.emit_address(source)}"
                    self.emit_call("void", "llvm.prefetch.p0", [address, *PREFETCH_HINTS])
                case Loop():
                    self.emit_loop(statement)
                case If(condition, body):
                    with self.emit_branch(self.emit_value(condition)):
                        self.emit_block(body)
                case Routine(body):
                    self.emit_routine(body)
                case Intrinsic():
                    self.emit_intrinsic(statement)

    def emit_intrinsic(self, call: Intrinsic) -> None:
        if not self.module.target.has(call.feature):
            self.emit_block(call.emulation)
            return
        arguments = [
            f"ptr {self.emit_address(each)}" if isinstance(each, Pointer) else self.emit_typed(each, 1)
            for each in call.arguments
        ]
        self.emit_call("void", call.name, arguments)

    def emit_routine(self, body: Sequence[Statement]) -> None:
        """Print `body` as a new function, and call it with the arrays and the values that it uses.

        The arrays are marked `noalias`, which lets LLVM move loads from one array past stores to another.
        """
        inner = _Function(self.module)
        inner.emit_block(body)
        arrays = [x for x in inner.used_storage if isinstance(x, Array) and x.space != "private"]
        self.used_storage.update(dict.fromkeys(arrays))

        name = f"routine{len(self.module.functions)}"
        parameters = [f"ptr noalias dereferenceable({a.size * a.dtype.itemsize}) %{a.name}" for a in arrays]
        parameters += [f"{_format_type(x.dtype, x.lanes)} %{x.attr}" for x in inner.captured_values]
        head = f"define internal void @{name}({', '.join(parameters)}) #0 {{"
        allocas = [_format_alloca(x) for x in inner.used_storage if x not in arrays]
        self.module.functions.append("\n".join([head, *allocas, *inner.lines, "ret void\n}"]))

        arguments = [f"ptr %{a.name}" for a in arrays]
        arguments += [self.emit_typed(x, x.lanes) for x in inner.captured_values]
        self.lines.append(f"call void @{name}({', '.join(arguments)})")

    @contextlib.contextmanager
    def emit_branch(self, condition: str) -> Iterator[None]:
        """Guard the code that is emitted inside with `condition`. Its values are forgotten afterwards."""
        label, outer_operands = f"if{next(self._numbers)}", dict(self._operands)
        self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.lines.append(f"br label %{label}.end\n{label}.end:")
        self._operands = outer_operands

    def emit_loop(self, loop: Loop) -> None:
        """Print a loop as `if (start < stop) do { ... } while (counter < stop)`, the form LLVM optimises."""
        i, start, stop = loop.counter.attr, self.emit_value(loop.start), self.emit_value(loop.stop)
        with self.emit_branch(self.emit(f"icmp slt i64 {start}, {stop}")):
            self.lines.append(f"br label %{i}.enter\n{i}.enter:\nbr label %{i}.body\n{i}.body:")
            self.lines.append(f"%{i} = phi i64 [{start}, %{i}.enter], [%{i}.next, %{i}.latch]")
            self._operands[loop.counter] = f"%{i}"
            self.emit_block(loop.body)
            self.lines.append(f"br label %{i}.latch\n{i}.latch:\n%{i}.next = add nsw i64 %{i}, {loop.step}")
            repeats = self.emit(f"icmp slt i64 %{i}.next, {stop}")
            self.lines.append(f"br i1 {repeats}, label %{i}.body, label %{i}.exit\n{i}.exit:")

    def emit_address(self, pointer: Pointer) -> str:
        """Compute an address. Its constant part is added last, so that nearby addresses share a register."""
        self.used_storage[pointer.array] = None
        opcode = f"getelementptr {TYPES[pointer.array.dtype]}, ptr"
        varying, constant = split_constant(pointer.offset)
        base = self.emit(f"{opcode} %{pointer.array.name}, i64 {self.emit_value(varying)}")
        return self.emit(f"{opcode} {base}, i64 {constant}") if constant else base

    def emit_read(self, source: Pointer | Variable, lanes: int) -> str:
        if isinstance(source, Variable):
            return self.emit(f"load {_format_type(source.dtype, lanes)}, ptr %{source.name}")
        dtype, address = source.array.dtype, self.emit_address(source)
        value = self.emit(f"load {_format_type(dtype, lanes)}, ptr {address}, align {dtype.itemsize}")
        if dtype is DType.bfloat16:
            return self.emit_from_bfloat16(value, lanes)
        return self.emit_cast(value, dtype, dtype.widened, lanes)

    def emit_write(self, target: Pointer | Variable, value: Expr, lanes: int, nontemporal: bool) -> None:
        if isinstance(target, Variable):
            self.used_storage[target] = None
            self.lines.append(f"store {self.emit_typed(value, lanes)}, ptr %{target.name}")
            return
        dtype = target.array.dtype
        if dtype is DType.bfloat16:
            stored = self.emit_to_bfloat16(value, lanes)
        else:
            stored = self.emit_cast(self.emit_broadcast(value, lanes), value.dtype, dtype, lanes)
        store = f"store {_format_type(dtype, lanes)} {stored}, ptr {self.emit_address(target)}"
        if nontemporal:
            self.lines.append(f"{store}, align {lanes * dtype.itemsize}, !nontemporal !{{i32 1}}")
        else:
            self.lines.append(f"{store}, align {dtype.itemsize}")

    # The methods below print expressions.

    def emit_value(self, root: Expr) -> str:
        """Emit the parts of an expression that have not been emitted yet, and return its operand."""
        if root not in self._operands:
            for expr in walk([root], skip=self._operands.__contains__):
                self._operands[expr] = self.emit_primitive(expr)
        return self._operands[root]

    def emit_broadcast(self, expr: Expr, lanes: int) -> str:
        """Return the operand of an expression with `lanes` lanes. A scalar is repeated in all of them."""
        if expr.lanes == lanes:
            return self.emit_value(expr)
        if expr.op == "const":
            return f"splat ({self.emit_typed(expr, 1)})"
        kind = _format_type(expr.dtype, lanes)
        first_lane = self.emit(f"insertelement {kind} poison, {self.emit_typed(expr, 1)}, i64 0")
        return self.emit(f"shufflevector {kind} {first_lane}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def emit_typed(self, expr: Expr, lanes: int) -> str:
        """Return the type and the operand of an expression with `lanes` lanes, such as `<8 x float> %t3`."""
        return f"{_format_type(expr.dtype, lanes)} {self.emit_broadcast(expr, lanes)}"

    def emit_primitive(self, expr: Expr) -> str:
        """Emit one node of an expression, whose arguments have been emitted already."""
        args, lanes = expr.args, expr.lanes
        match expr.op:
            case "const":
                return _format_constant(expr)
            case "name":  # This function has not defined the name, so its caller must pass it.
                self.captured_values[expr] = None
                return f"%{expr.attr}"
            case "cast":
                return self.emit_cast(self.emit_value(args[0]), args[0].dtype, expr.dtype, lanes)
            case "bitcast":
                source = self.emit_typed(args[0], lanes)
                return self.emit(f"bitcast {source} to {_format_type(expr.dtype, lanes)}")
            case "select":
                return self.emit(f"select {', '.join(self.emit_typed(arg, lanes) for arg in args)}")
            case "max" | "min":
                return self.emit_min_max(expr)
            case "shuffle":
                return self.emit_shuffle(expr)
            case "make_pair" | "dot_pairs":
                return self.emit_pair_op(expr)
            case "vector":
                return self.emit_vector([self.emit_value(arg) for arg in args], expr.dtype)
        return self.emit_float_op(expr) if is_float(args[0].dtype) else self.emit_integer_op(expr)

    def emit_cast(self, operand: str, source: DType, target: DType, lanes: int) -> str:
        if source is target:
            return operand
        opcode = _choose_cast(source, target)
        return self.emit(f"{opcode} {_format_type(source, lanes)} {operand} to {_format_type(target, lanes)}")

    def emit_arithmetic(self, opcode: str, args: Sequence[Expr], lanes: int) -> str:
        operands = ", ".join(self.emit_broadcast(arg, lanes) for arg in args)
        return self.emit(f"{opcode} {_format_type(args[0].dtype, lanes)} {operands}")

    def emit_integer_op(self, expr: Expr) -> str:
        a = expr.args[0]
        if expr.op == "neg":
            return self.emit_value(0 - a)
        if expr.op == "abs":
            return self.emit_value(a * (1 - 2 * (a < 0).to(a.dtype)))
        opcode = INTEGER_OPCODES[expr.op].format("u" if a.dtype is DType.uint32 else "s")
        return self.emit_arithmetic(opcode, expr.args, expr.lanes)

    def emit_float_op(self, expr: Expr) -> str:
        """Emit an instruction, an intrinsic or a polynomial if there is one, and else call the C library."""
        op, lanes, is_single = expr.op, expr.lanes, expr.dtype is DType.float32
        if op in FLOAT_OPCODES:
            return self.emit_arithmetic(FLOAT_OPCODES[op], expr.args, lanes)
        if op in INTRINSICS:
            suffix = (f"v{lanes}" if lanes > 1 else "") + ("f32" if is_single else "f64")
            intrinsic = f"llvm.{INTRINSICS[op]}.{suffix}"
            arguments = [self.emit_typed(arg, lanes) for arg in expr.args]
            return self.emit_call(_format_type(expr.dtype, lanes), intrinsic, arguments)
        if is_single and op in POLYNOMIALS:
            return self.emit_value(POLYNOMIALS[op](expr.args[0]))
        if op in COMPOSITES:
            return self.emit_value(COMPOSITES[op](expr.args[0]))
        scalar, function = TYPES[expr.dtype], f"{op}f" if is_single else op
        results = [self.emit_call(scalar, function, [f"{scalar} {x}"]) for x in self.emit_lanes(expr.args[0])]
        return self.emit_vector(results, expr.dtype)

    def emit_min_max(self, expr: Expr) -> str:
        """Emit a comparison and a select. If either argument is NaN, the result is the first argument."""
        (a, b), lanes = expr.args, expr.lanes
        takes_b = self.emit_typed(a < b if expr.op == "max" else a > b, lanes)
        return self.emit(f"select {takes_b}, {self.emit_typed(b, lanes)}, {self.emit_typed(a, lanes)}")

    def emit_lanes(self, expr: Expr) -> list[str]:
        """Take a vector apart, and return a scalar operand for each lane."""
        if expr.lanes == 1:
            return [self.emit_value(expr)]
        whole = self.emit_typed(expr, expr.lanes)
        return [self.emit(f"extractelement {whole}, i64 {lane}") for lane in range(expr.lanes)]

    def emit_vector(self, scalars: Sequence[str], dtype: DType) -> str:
        """Put a vector together from a scalar operand for each lane."""
        if len(scalars) == 1:
            return scalars[0]
        kind, value = _format_type(dtype, len(scalars)), "poison"
        for lane, scalar in enumerate(scalars):
            value = self.emit(f"insertelement {kind} {value}, {TYPES[dtype]} {scalar}, i64 {lane}")
        return value

    def emit_shuffle(self, expr: Expr) -> str:
        a, b = expr.args
        picks: tuple[int, ...] = expr.attr
        if len(picks) == 1:
            return self.emit_lanes(a if picks[0] < a.lanes else b)[picks[0] % a.lanes]
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        vectors = f"{self.emit_typed(a, a.lanes)}, {self.emit_typed(b, a.lanes)}"
        return self.emit(f"shufflevector {vectors}, <{len(picks)} x i32> <{mask}>")

    # The methods below print bfloat16. Memory holds it as i16, which every target can load and store.

    def emit_from_bfloat16(self, bits: str, lanes: int) -> str:
        words = _format_type(DType.uint32, lanes)
        extended = self.emit_cast(bits, DType.uint16, DType.uint32, lanes)
        shifted = self.emit(f"shl {words} {extended}, {self.emit_broadcast(const(16, DType.uint32), lanes)}")
        return self.emit(f"bitcast {words} {shifted} to {_format_type(DType.float32, lanes)}")

    def emit_to_bfloat16(self, value: Expr, lanes: int) -> str:
        """Round to nearest even. Without the instruction, `fptrunc` would be a library call."""
        if self.module.target.has_bfloat16 and lanes > 1:
            rounded = self.emit(f"fptrunc {self.emit_typed(value, lanes)} to <{lanes} x bfloat>")
            return self.emit(f"bitcast <{lanes} x bfloat> {rounded} to <{lanes} x i16>")
        bits = self.emit_broadcast(round_to_bits(value), lanes)
        return self.emit_cast(bits, DType.uint32, DType.uint16, lanes)

    def emit_pair_op(self, expr: Expr) -> str:
        """Emit `make_pair` or `dot_pairs`, as instructions of AVX-512 BF16 or else as their emulation."""
        if not self.module.target.has_bfloat16 or expr.lanes != PAIR_LANES:
            return self.emit_value(EMULATIONS[expr.op](*expr.args))
        floats, halves = f"<{PAIR_LANES} x float>", f"<{2 * PAIR_LANES} x bfloat>"
        a, b, *total = (self.emit_typed(arg, PAIR_LANES) for arg in expr.args)
        if expr.op == "dot_pairs":
            pairs = [f"{halves} {self.emit(f'bitcast {x} to {halves}')}" for x in (a, b)]
            return self.emit_call(floats, "llvm.x86.avx512bf16.dpbf16ps.512", [*total, *pairs])
        # The instruction puts all lanes of its second operand before those of its first.
        rounded = self.emit_call(halves, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", [b, a])
        picks = ", ".join(f"i32 {lane}, i32 {PAIR_LANES + lane}" for lane in range(PAIR_LANES))
        mask = f"<{2 * PAIR_LANES} x i32> <{picks}>"
        interleaved = self.emit(f"shufflevector {halves} {rounded}, {halves} poison, {mask}")
        return self.emit(f"bitcast {halves} {interleaved} to {floats}")
