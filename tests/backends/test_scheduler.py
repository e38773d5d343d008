import ctypes
import time

from cnnctl.backends.cpu import CpuBackend
from cnnctl.backends.cpu.executable import KERNEL_SIGNATURE, POINTER, CpuExecutable, ThreadPool
from cnnctl.backends.cpu.library import NativeKernel, get_host_library
from cnnctl.backends.cpu.scheduler import KernelCall

# On Windows, so large a stack frame calls a stack probe, which the loader must be able to find.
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

    @KERNEL_SIGNATURE
    def slow(*_):
        time.sleep(0.05)
        done.append("slow")

    @KERNEL_SIGNATURE
    def parallel(*_):
        done.append("parallel")

    library = get_host_library()
    kernels = [
        NativeKernel(ctypes.cast(slow, POINTER).value, chunks=1, scratch_bytes=0),
        NativeKernel(ctypes.cast(parallel, POINTER).value, chunks=4, scratch_bytes=0),
        NativeKernel(library.load_function("large frame", LARGE_FRAME.format), chunks=4, scratch_bytes=0),
    ]
    thread_pool = ThreadPool(library, 3, CpuBackend().allocate)
    CpuExecutable(thread_pool, [KernelCall(kernel, []) for kernel in kernels]).run(2)
    assert done == 2 * ["slow", *4 * ["parallel"]]


def test_each_chunk_runs_once_although_the_shares_are_unequal():
    done = []

    @KERNEL_SIGNATURE
    def record(arguments, scratch, chunk):
        time.sleep(0.002 * (chunk == 0))  # The other threads then steal from the first share.
        done.append(chunk)

    counts, address = [23, 2, 1, 7], ctypes.cast(record, POINTER).value
    calls = [KernelCall(NativeKernel(address, chunks, scratch_bytes=0), []) for chunks in counts]
    CpuExecutable(ThreadPool(get_host_library(), 5, CpuBackend().allocate), calls).run(3)
    for chunks in 3 * counts:
        assert sorted(done[:chunks]) == list(range(chunks))
        del done[:chunks]
    assert not done
