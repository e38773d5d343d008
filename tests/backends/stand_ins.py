"""As much of CuPy and of cuDNN's front end as the CUDA back end uses, so that its host code runs anywhere.

The card's memory is one host array, which PoCL runs the generated kernels on and NumPy the convolutions.
A stream runs nothing until something waits for it, so a missing wait gives a wrong result.
"""

import ctypes
import enum
import itertools
import sys
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np
import pyopencl as cl
import pytest
from cuda import pathfinder

from cnnctl.backends import cuda, gpu
from cnnctl.backends.cuda import driver, nvrtc
from cnnctl.backends.opencl.driver import opencl_devices
from cnnctl.backends.reference.evaluate import convolve
from cnnctl.graph.ops import Geometry
from tests.backends.emulation import EMULATED

CARD_BYTES = 1 << 28


class CudaError(RuntimeError):
    def __init__(self, status):
        self.status = status


class Card:
    """`cuda` is CuPy's module of that name."""

    def __init__(self, device):
        self.memory = np.empty(CARD_BYTES + 4096, np.uint8)
        self.memory = self.memory[-self.memory.ctypes.data % 4096 :][:CARD_BYTES]
        self.queue = cl.CommandQueue(cl.Context([device]))
        self.buffer = cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=self.memory)
        self.start, self.used = self.memory.ctypes.data, 0
        self.streams, self.capture, self.replays = [], None, 0
        self.contexts = set()  # the numbers of the cards that have been current
        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
            driverGetVersion=lambda: 13000,
            memGetInfo=lambda: (CARD_BYTES - self.used, CARD_BYTES),
            memsetAsync=lambda *call: self.streams[call[-1]].submit(ctypes.memset, *call[:3]),
            memcpyAsync=self._copy,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(CUDADriverError=CudaError),
            Device=lambda number: Device(self, number),
            Stream=lambda non_blocking: Stream(self),
            Module=lambda: Module(self),
            Memory=self._allocate,
            PinnedMemory=bytearray,
            PinnedMemoryPointer=lambda memory, offset: memoryview(memory)[offset:],
            get_elapsed_time=lambda first, second: 1000 * (second.time - first.time),
        )

    def _allocate(self, nbytes):
        if self.used + nbytes > CARD_BYTES:
            raise CudaError(2)
        self.memory[self.used :][:nbytes] = 255
        memory, self.used = Memory(self.start + self.used), self.used + nbytes + -nbytes % 256
        return memory

    def _copy(self, target, source, nbytes, direction, stream):
        assert 0 <= (target, source)[direction - 1] - self.start <= self.used - nbytes
        self.streams[stream].submit(ctypes.memmove, target, source, nbytes)


class Device:
    compute_capability = "90"

    def __init__(self, card, number):
        self.card, self.number = card, number

    def use(self):
        self.card.contexts.add(self.number)

    __enter__ = use

    def __exit__(self, *_):
        """Goes back to the card that a thread starts with."""
        self.card.contexts.add(0)


class Memory:
    def __init__(self, ptr):
        self.ptr = ptr


class Event:
    def __init__(self, stream):
        self.stream, self.time = stream, None

    def __call__(self):
        self.time = time.perf_counter()

    def wait(self):
        while (self, ()) in self.stream.pending:
            self.stream.advance()


class Stream:
    def __init__(self, card):
        self.card, self.ptr, self.pending = card, len(card.streams), deque()
        card.streams.append(self)

    def submit(self, function, *arguments):
        if self.card.capture is None:
            self.pending.append((function, arguments))
        else:
            self.card.capture.append((self, function, arguments))

    def advance(self):
        function, arguments = self.pending.popleft()
        function(*arguments)

    def record(self):
        self.submit(event := Event(self))
        return event

    def wait_event(self, event):
        self.submit(event.wait)

    def synchronize(self):
        assert self.card.capture is None
        while self.pending:
            self.advance()

    def begin_capture(self):
        self.card.capture = []

    def end_capture(self):
        captured, self.card.capture = self.card.capture, None

        def launch(stream):
            stream.synchronize()
            for each, function, arguments in captured:
                each.submit(function, *arguments)
            stream.synchronize()
            assert not any(each.pending for each in self.card.streams), "a stream was never joined"
            self.card.replays += 1

        return SimpleNamespace(launch=launch)


class Module:
    """Loads OpenCL C, whose kernels take each pointer as a buffer and an offset."""

    def __init__(self, card):
        self.card = card

    def load(self, code):
        self.program = (
            None if b"clock64" in code else cl.Program(self.card.queue.context, code.decode()).build()
        )

    def get_function(self, name):
        card, kernel = self.card, self.program and cl.Kernel(self.program, name)

        def run(groups, threads, pointers):
            for slot, pointer in enumerate(pointers):
                kernel.set_arg(2 * slot, card.buffer)
                kernel.set_arg(2 * slot + 1, pointer - np.uint64(card.start))
            cl.enqueue_nd_range_kernel(card.queue, kernel, (groups * threads,), (threads,)).wait()

        return lambda grid, block, arguments, stream: kernel and stream.submit(run, *grid, *block, arguments)


Note = enum.Enum("Note", "TENSOR_CORE DOWN_CONVERT_INPUTS NONDETERMINISTIC REDUCED_PRECISION_REDUCTION")
Knob = enum.Enum("Knob", "TILE_SIZE")
ENGINES = {5: {Note.TENSOR_CORE, Note.NONDETERMINISTIC}, 7: {Note.TENSOR_CORE}, 0: set()}
SUGGESTED = [(5, {}), (7, {Knob.TILE_SIZE: 2}), (7, {Knob.TILE_SIZE: 1}), (0, {})]


class Declined(Exception):
    pass


def frontend(card):
    return SimpleNamespace(
        data_type=SimpleNamespace(HALF="float16", BFLOAT16="bfloat16", FLOAT="float32"),
        heur_mode=SimpleNamespace(A=0, FALLBACK=1),
        numerical_note=Note,
        knob_type=Knob,
        cudnnGraphNotSupportedError=Declined,
        backend_version=lambda: 91900,
        create_handle=SimpleNamespace,
        set_stream=lambda handle, stream: setattr(handle, "stream", card.streams[stream]),
        pygraph=lambda **_: Graph(card),
    )


class Operand:
    def __init__(self, name=None, **settings):
        vars(self).update(settings)

    def __getattr__(self, setter):
        return lambda value: setattr(self, setter.removeprefix("set_"), value) or self

    def at(self, card, pointer):
        """Channels last, whatever the strides."""
        assert pointer % 16 == 0
        strides = np.multiply(self.stride, np.dtype(self.data_type).itemsize)
        return np.moveaxis(
            np.ndarray(self.dim, self.data_type, card.memory, pointer - card.start, strides), 1, 3
        )


class Graph:
    tensor, workspace_bytes = Operand, 100
    validate = build_operation_graph = build_plans = lambda self: None

    def __init__(self, card):
        self.card, self.plans, self.wanted = card, [], {}

    def _convolution(self, kind, x, w, y, pre_padding, post_padding, stride, dilation):
        self.kind, self.operands, self.window = kind, (x, w, y), (stride, pre_padding, dilation)
        assert pre_padding == post_padding
        return {"forward": y, "backward_data": x, "backward_filter": w}[kind]

    def conv_fprop(self, image, weight, **window):
        return self._convolution("forward", image, weight, Operand(), **window)

    def conv_dgrad(self, loss, filter, **window):
        return self._convolution("backward_data", Operand(), filter, loss, **window)

    def conv_wgrad(self, image, loss, **window):
        return self._convolution("backward_filter", image, Operand(), loss, **window)

    def create_execution_plans(self, modes):
        self.plans += SUGGESTED

    def create_execution_plan(self, engine, knobs):
        if (engine, knobs) not in SUGGESTED:
            raise Declined("no such engine")
        self.plans.append((engine, knobs))

    def select_numeric_notes(self, notes):
        self.wanted.update(zip(notes, itertools.repeat(True)))

    def deselect_numeric_notes(self, notes):
        self.wanted.update(zip(notes, itertools.repeat(False)))

    def get_execution_plan_count(self):
        return len(self.plans)

    def get_engine_and_knobs_at_index(self, index):
        return self.plans[index]

    def build_plan_at_index(self, index):
        if any((note in ENGINES[self.plans[index][0]]) != wanted for note, wanted in self.wanted.items()):
            raise Declined("deselected")

    def get_workspace_size_plan_at_index(self, index):
        return self.workspace_bytes

    def execute_plan_at_index(self, pointers, workspace, index, handle):
        handle.stream.submit(ctypes.memset, workspace, 255, self.workspace_bytes)
        handle.stream.submit(self._run, *(each.at(self.card, pointers[each]) for each in self.operands))

    def _run(self, x, w, y):
        w, groups = np.moveaxis(w, 0, 3), x.shape[3] // w.shape[3]
        g = Geometry(len(x), x.shape[1:3], x.shape[3], y.shape[3], w.shape[:2], *self.window, groups)
        a, b, out = {"forward": (x, w, y), "backward_data": (y, w, x), "backward_filter": (x, y, w)}[
            self.kind
        ]
        assert (a.shape, b.shape, out.shape) == g.shapes(self.kind)
        out[...] = convolve(self.kind, g, a.astype(float), b.astype(float))


def install(patch):
    """Until `patch` is undone, device=cuda opens the card that this returns."""
    hosts = [device for device in opencl_devices() if device.type & cl.device_type.CPU]
    card = Card(hosts[0]) if hosts else pytest.skip("the stand-in card needs PoCL")
    patch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=card.cuda))
    patch.setitem(sys.modules, "cudnn", frontend(card))
    for name in ("backend", "executable", "plans"):  # imported anew, and forgotten afterwards
        patch.setattr(cuda, name, None, raising=False)
        patch.setitem(sys.modules, f"{cuda.__name__}.{name}", None)
        del sys.modules[f"{cuda.__name__}.{name}"]
    patch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: None)
    patch.setattr(driver, "nvidia_cards", lambda: [driver.Card("stand-in", None)] * 2)
    patch.setattr(nvrtc, "machine_code", lambda source, capability: source.encode())
    patch.setattr(gpu, "_loaded", defaultdict(dict))

    from cnnctl.backends.cuda.backend import CudaBackend

    CudaBackend.dialect, CudaBackend.kernels_per_program = EMULATED, 32
    return card
