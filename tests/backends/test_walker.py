import ctypes
import time

from cnnctl.backends.cpu import CpuBackend
from cnnctl.backends.cpu.codegen import host_target
from cnnctl.backends.cpu.executable import KERNEL, POINTER, Call, CpuExecutable, Team
from cnnctl.backends.cpu.library import Native, library

# Windows must touch each page of such a frame in turn, through a routine that the loader has to find.
LARGE_FRAME = """
define void @{}(ptr %arguments, ptr %scratch, i64 %chunk) nounwind {{
  %frame = alloca [200000 x i8]
  %place = getelementptr i8, ptr %frame, i64 %chunk
  store volatile i8 1, ptr %place
  ret void
}}
"""


def test_threads_that_fell_asleep_in_a_long_wait_keep_the_order():
    done = []

    @KERNEL
    def slow(*_):
        time.sleep(0.05)
        done.append("slow")

    wide = KERNEL(lambda *_: done.append("wide"))
    kernels = [(ctypes.cast(slow, POINTER).value, 1), (ctypes.cast(wide, POINTER).value, 4)]
    kernels.append((library(host_target()).function(LARGE_FRAME.format, "large frame"), 4))
    team = Team(library(host_target()), 3, CpuBackend().allocate)
    CpuExecutable(team, [Call(Native(address, chunks, 0), []) for address, chunks in kernels]).run(2)
    assert done == 2 * ["slow", *4 * ["wide"]]
