"""The kernel language: loops, branches, memory and variables around the graph's expressions.

A template is Python code that calls the methods of a `Kernel`, which records them as statements:

    k = Kernel(groups=1)
    x = k.array("argument", DType.float32, 64)
    with k.loop(64, step=8) as i:
        k.store(x + i, 2 * k.load(x + i, lanes=8))

So a Python loop is unrolled, while `Kernel.loop` becomes a loop in the generated code. Expressions have no
side effects, and a printer emits each one where a statement first needs it. The order of reads from memory
and from variables does matter, so each read is a statement that gives its result a name.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, as_index, const, node

Space = Literal["argument", "shared", "private"]


@dataclass(frozen=True)
class Array:
    """An array in one of three memory spaces.

    An "argument" is a tensor of the launch. One that is written never overlaps another. A "shared" array
    belongs to one group: it is a GPU's shared memory, or a CPU thread's scratch memory, which may be as large
    as a cache. A "private" array belongs to one thread, and must be small.
    """

    name: str
    dtype: DType
    size: int
    space: Space


@dataclass(frozen=True)
class Pointer:
    """The address of an element. Offsets count elements, not bytes."""

    array: Array
    offset: Expr

    def __add__(self, elements: Value) -> Pointer:
        return Pointer(self.array, self.offset + elements)


@dataclass(frozen=True)
class Variable:
    """A scalar or vector that can be assigned to, such as a running sum. It normally lives in registers."""

    name: str
    dtype: DType
    lanes: int


@dataclass(frozen=True)
class Read:
    """Read `source` into the name `result`. Narrow types such as float16 are widened as they are read."""

    result: Expr
    source: Pointer | Variable


@dataclass(frozen=True)
class Write:
    """Write `lanes` elements to `target`. `value` has the target's widened type, and a scalar is broadcast.

    A non-temporal write may bypass the caches. Its address must be a multiple of its size.
    """

    target: Pointer | Variable
    value: Expr
    lanes: int
    nontemporal: bool = False


@dataclass(frozen=True)
class Prefetch:
    """Ask for a cache line ahead of its use. This is a hint, so the address may lie outside its array."""

    source: Pointer


@dataclass(frozen=True)
class Barrier:
    """Wait for the group's other threads. After this, their writes to shared arrays are visible."""


@dataclass(frozen=True)
class Call:
    """Call a function of a GPU dialect's prelude, for its side effects."""

    function: str
    arguments: tuple[Pointer | Expr, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Run `body` for each value of `counter` in `range(start, stop, step)`."""

    counter: Expr
    start: Expr
    stop: Expr
    step: int
    body: list[Statement] = field(default_factory=list)
    unroll: int = 0  # On a GPU, so many iterations are unrolled. With 0, the printer decides.


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Routine:
    """A separate function on a CPU. It cannot use its caller's variables or private arrays."""

    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Intrinsic:
    """Call an LLVM intrinsic for its side effects. A CPU that lacks `feature` runs `emulation` instead."""

    name: str
    feature: str
    arguments: tuple[Pointer | Expr, ...]
    emulation: list[Statement] = field(default_factory=list)


Statement = Read | Write | Prefetch | Barrier | Call | Loop | If | Routine | Intrinsic


class Kernel:
    """A function that a launch runs once for each of `groups` groups of `threads` threads.

    A group is a thread block in CUDA, and a work-group in OpenCL. On a CPU, it is a chunk of work for a
    single thread. The expressions `group` and `thread` give the numbers of the running group and thread.
    """

    def __init__(self, groups: int, threads: int = 1) -> None:
        self.groups, self.threads = groups, threads
        self.group, self.thread = _make_id("group", groups), _make_id("thread", threads)
        self.arrays: list[Array] = []
        self.variables: list[Variable] = []
        self.body: list[Statement] = []
        self._block = self.body  # New statements are appended here.
        self._numbers = itertools.count()

    def array(self, space: Space, dtype: DType, size: int) -> Pointer:
        """Declare an array, and return its start. Arguments are passed in the order of their declarations."""
        self.arrays.append(Array(self._name("a"), dtype, size, space))
        return Pointer(self.arrays[-1], as_index(0))

    def variable(self, initial: Expr, lanes: int = 0) -> Variable:
        """Declare a variable, and set it to `initial`. A scalar is broadcast if `lanes` is given."""
        self.variables.append(Variable(self._name("r"), initial.dtype, lanes or initial.lanes))
        self.set(self.variables[-1], initial)
        return self.variables[-1]

    def get(self, variable: Variable) -> Expr:
        return self._read(variable, variable.dtype, variable.lanes)

    def set(self, variable: Variable, value: Expr) -> None:
        self._block.append(Write(variable, value.to(variable.dtype), variable.lanes))

    def load(self, pointer: Pointer, lanes: int = 1) -> Expr:
        """Load `lanes` consecutive elements, which need not be aligned."""
        return self._read(pointer, pointer.array.dtype.widened, lanes)

    def store(self, pointer: Pointer, value: Value, lanes: int = 0, nontemporal: bool = False) -> None:
        """Store a value, converted to the array's type. A scalar is broadcast if `lanes` is given."""
        dtype = pointer.array.dtype.widened
        value = value.to(dtype) if isinstance(value, Expr) else const(value, dtype)
        self._block.append(Write(pointer, value, lanes or value.lanes, nontemporal))

    def prefetch(self, pointer: Pointer) -> None:
        self._block.append(Prefetch(pointer))

    def barrier(self) -> None:
        self._block.append(Barrier())

    @contextlib.contextmanager
    def loop(self, stop: Value, step: int = 1, start: Value = 0, unroll: int = 0) -> Iterator[Expr]:
        """Open a loop over `range(start, stop, step)`, and give its counter.

        If the loop is known to run once, only its body is recorded. If it is known never to run, nothing is.
        """
        first, end = as_index(start), as_index(stop)
        if first.op == end.op == "const" and end.attr - first.attr <= step:
            with self.when(first < end):
                yield first
            return
        # Tight bounds on the counter let the expressions in the body drop needless checks and clamps.
        last = end.bounds[1] - 1
        if first.op == "const" and math.isfinite(last):
            last -= (last - first.attr) % step
        counter = node("name", DType.index, attr=self._name("i"), bounds=(first.bounds[0], last))
        loop = Loop(counter, first, end, step, unroll=unroll)
        self._block.append(loop)
        with self._record_into(loop.body):
            yield counter

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """Open a branch. If the condition is a constant, the body is kept without a test or is dropped."""
        branch = If(condition)
        if condition.op != "const":
            self._block.append(branch)
        with self._record_into(self._block if condition.is_const(True) else branch.body):
            yield

    @contextlib.contextmanager
    def routine(self) -> Iterator[None]:
        """Open a block that is compiled as a separate function, so that a hot loop has all the registers.

        Within one function, the constants hoisted out of one loop would make another loop spill its sums.
        """
        routine = Routine()
        self._block.append(routine)
        with self._record_into(routine.body):
            yield

    @contextlib.contextmanager
    def intrinsic(self, name: str, feature: str, arguments: Sequence[Pointer | Expr]) -> Iterator[None]:
        """Call an LLVM intrinsic, and open the block that emulates it on a CPU without `feature`."""
        call = Intrinsic(name, feature, tuple(arguments))
        self._block.append(call)
        with self._record_into(call.emulation):
            yield

    @contextlib.contextmanager
    def _record_into(self, block: list[Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _read(self, source: Pointer | Variable, dtype: DType, lanes: int) -> Expr:
        result = node("name", dtype, attr=self._name("v"), lanes=lanes)
        self._block.append(Read(result, source))
        return result


def _make_id(name: str, count: int) -> Expr:
    """Return the index that tells `count` groups or threads apart. For a count of 1, it is the constant 0."""
    return as_index(0) if count == 1 else node("name", DType.index, attr=name, bounds=(0, count - 1))


def bitcast(value: Expr, dtype: DType) -> Expr:
    """Reinterpret the bits of a value as another type of the same size."""
    return node("bitcast", dtype, (value,))


def shuffle(a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
    """Pick lanes from two vectors of equal width. The lanes of `b` are numbered after those of `a`."""
    return node("shuffle", a.dtype, (a, b), tuple(picks), lanes=len(picks))


def vector(scalars: Sequence[Expr]) -> Expr:
    """Build a vector from one scalar for each lane."""
    return node("vector", scalars[0].dtype, tuple(scalars), lanes=len(scalars))


def resize_vector(value: Expr, lanes: int) -> Expr:
    """Keep the first `lanes` lanes of a vector, or extend it by repeating some of its lanes."""
    if value.lanes == lanes:
        return value
    if value.lanes == 1:
        return vector([value] * lanes)
    if value.lanes == 2:
        # With AVX-512, LLVM can compile the float64 lanes 0, 1, 1, 1, ... to a broadcast of lane 0.
        return shuffle(value, value, [lane % 2 for lane in range(lanes)])
    return shuffle(value, value, [min(lane, value.lanes - 1) for lane in range(lanes)])
