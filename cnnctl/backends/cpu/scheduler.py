"""The scheduler: the native loop in which every thread takes chunks of work until the run is done.

Each chunk of each launch has a number, its *ticket*. A *stage* is a range of tickets that may run in
parallel, once all earlier tickets are done. It is cut into one equal *share* for each thread, and each thread
runs this loop:

    for each stage of each step:
        wait until done >= the stage's first ticket
        for each share, starting with the thread's own:
            while the share has a ticket left:
                claim it                       (by compare-and-swap on the share's counter)
                run the ticket's chunk
            done += the number of chunks that were run

Chunks are numbered in the order of their pixels. So a thread gets the same pixels in one launch after
another, and finds its inputs in its own cache. It steals from other shares only when its own is finished.

There is no barrier that every thread must reach, and a thread claims a ticket only when it can start on it.
So a thread that is late, asleep or descheduled between two chunks delays no other. A waiting thread first
spins, then yields its core, and at last sleeps.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnctl.backends.base import Bytes
from cnnctl.backends.cpu.library import NativeKernel
from cnnctl.kernels.cpu.target import Target

COUNTER_SPACING = 128  # The counters lie this many bytes apart, so that they share no cache line.
SPINS = 256
YIELDS = 4096
SLEEP_MICROSECONDS = 100

# For each architecture, these give the IR that reads and writes the floating-point control register, that
# register's bits for flushing denormals to zero, and the instruction that marks a spin loop.
X86 = {
    "declare": "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)\n"
    "declare void @llvm.x86.sse2.pause()",
    "save": "call void @llvm.x86.sse.stmxcsr(ptr %saved)",
    "restore": "call void @llvm.x86.sse.ldmxcsr(ptr {})",
    "flush": str(0x8040),
    "relax": "call void @llvm.x86.sse2.pause()",
}
ARM = {
    "declare": "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)\n"
    "declare void @llvm.aarch64.hint(i32)",
    "save": "%fpcr = call i64 @llvm.aarch64.get.fpcr()\nstore i64 %fpcr, ptr %saved",
    "restore": "{0}.bits = load i64, ptr {0}\ncall void @llvm.aarch64.set.fpcr(i64 {0}.bits)",
    "flush": str(1 << 24),
    "relax": "call void @llvm.aarch64.hint(i32 1)",
}
# For each operating system, these give the IR that yields the core and the IR that sleeps.
POSIX = {
    "declare": "declare i32 @sched_yield()\ndeclare i32 @usleep(i32)",
    "yield": "call i32 @sched_yield()",
    "sleep": f"call i32 @usleep(i32 {SLEEP_MICROSECONDS})",
}
# Sleep() lasts until the next clock tick, up to 16 ms later, so a thread waits on a high-resolution timer.
HIGH_RESOLUTION, TIMER_ALL_ACCESS = 2, 0x1F0003
WINDOWS = {
    "declare": f"""
@due = private constant i64 {-10 * SLEEP_MICROSECONDS}  ; The unit is 100 ns, and the sign means "from now".
declare i32 @SwitchToThread()
declare ptr @CreateWaitableTimerExW(ptr, ptr, i32, i32)
declare i32 @SetWaitableTimer(ptr, ptr, i32, ptr, ptr, i32)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)""",
    "yield": "call i32 @SwitchToThread()",
    "sleep": f"""
%timer = call ptr @CreateWaitableTimerExW(ptr null, ptr null, i32 {HIGH_RESOLUTION}, i32 {TIMER_ALL_ACCESS})
call i32 @SetWaitableTimer(ptr %timer, ptr @due, i32 0, ptr null, ptr null, i32 0)
call i32 @WaitForSingleObject(ptr %timer, i32 1)
call i32 @CloseHandle(ptr %timer)""",
}


@dataclass(frozen=True)
class KernelCall:
    """A kernel with its arguments. Each is a view that starts at a tensor and keeps its buffer alive."""

    kernel: NativeKernel
    arguments: Sequence[Bytes]


class StepTables:
    """The tables of one step that the scheduler reads. Each entry is a 64-bit word.

    `stages` has a row for each stage: the ticket that follows its last, and the start and the end of its rows
    in the call table. That has a row for each call: the kernel's address, and the address of its argument
    list. A stage is normally one call. Consecutive calls of a single chunk form one stage, which one thread
    runs.
    """

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self.calls = calls
        self._arguments = np.array([view.ctypes.data for call in calls for view in call.arguments], np.int64)
        list_bytes = [self._arguments.itemsize * len(call.arguments) for call in calls]
        lists = itertools.accumulate(list_bytes, initial=self._arguments.ctypes.data)
        rows = [(call.kernel.address, start) for call, start in zip(calls, lists)]
        self._call_table = np.array(rows, np.int64)

        chunks = [call.kernel.chunks for call in calls]
        first_calls = [i for i, count in enumerate(chunks) if i == 0 or count > 1 or chunks[i - 1] > 1]
        end_tickets = np.cumsum([chunks[i] for i in first_calls])
        row_bytes = 2 * self._call_table.itemsize
        bounds = self._call_table.ctypes.data + row_bytes * np.array([*first_calls, len(calls)])
        self.stages = np.column_stack([end_tickets, bounds[:-1], bounds[1:]]).astype(np.int64)
        self.address = self.stages.ctypes.data
        self.tickets, self.max_chunks = int(end_tickets[-1]), max(chunks)


def print_scheduler(target: Target, name: str) -> str:
    """Return the LLVM IR of `void name(counters, stages, tickets per step, steps, scratch, thread, threads)`.

    The first counter is `done`. Each share has one after it, which holds the next ticket to be claimed.

    The function returns when all tickets of all steps are done. While it runs, denormal numbers are flushed
    to zero, because many processors compute with them very slowly.
    """
    cpu = X86 if target.is_x86 else ARM
    system = WINDOWS if "windows" in target.triple else POSIX
    return f"""
{cpu["declare"]}
{system["declare"]}
define void @{name}(
  ptr %done, ptr %stages, i64 %tickets, i64 %steps, ptr %scratch, i64 %thread, i64 %threads
) nounwind {{
entry:  ; Save the floating-point mode, and turn on the flushing of denormals.
  %saved = alloca i64
  %flushing = alloca i64
  store i64 0, ptr %saved
  {cpu["save"]}
  %mode = load i64, ptr %saved
  %mode.flushing = or i64 %mode, {cpu["flush"]}
  store i64 %mode.flushing, ptr %flushing
  {cpu["restore"].format("%flushing")}
  %total = mul i64 %tickets, %steps
  br label %enter
enter:  ; This stage has the tickets from %first up to %end. %base counts those of earlier steps.
  %stage = phi ptr [%stages, %entry], [%stage.next, %advance]
  %base = phi i64 [0, %entry], [%base.next, %advance]
  %first = phi i64 [0, %entry], [%end, %advance]
  %end.local = load i64, ptr %stage
  %end = add i64 %base, %end.local
  br label %wait
wait:  ; Wait until all earlier tickets are done.
  %waits = phi i64 [0, %enter], [%waits.next, %spin], [%waits.next, %yield], [%waits.next, %sleep]
  %waits.next = add i64 %waits, 1
  %finished = load atomic i64, ptr %done acquire, align 8
  %ready = icmp sge i64 %finished, %first
  br i1 %ready, label %open, label %idle
idle:
  %briefly = icmp slt i64 %waits, {SPINS}
  br i1 %briefly, label %spin, label %longer
spin:
  {cpu["relax"]}
  br label %wait
longer:
  %awake = icmp slt i64 %waits, {SPINS + YIELDS}
  br i1 %awake, label %yield, label %sleep
yield:
  {system["yield"]}
  br label %wait
sleep:
  {system["sleep"]}
  br label %wait
open:  ; The stage may start, unless the last step has ended.
  %over = icmp sge i64 %first, %total
  %size = sub i64 %end, %first
  br i1 %over, label %exit, label %visit
visit:  ; Visit the next share, which has the tickets from %low up to %high.
  %visits = phi i64 [0, %open], [%visits.next, %leave]
  %visits.next = add i64 %visits, 1
  %owner.unwrapped = add i64 %thread, %visits
  %owner = urem i64 %owner.unwrapped, %threads
  %owner.next = add i64 %owner, 1
  %counter.offset = mul i64 %owner.next, {COUNTER_SPACING}
  %counter = getelementptr i8, ptr %done, i64 %counter.offset
  %low.scaled = mul i64 %size, %owner
  %low.local = udiv i64 %low.scaled, %threads
  %low = add i64 %first, %low.local
  %high.scaled = mul i64 %size, %owner.next
  %high.local = udiv i64 %high.scaled, %threads
  %high = add i64 %first, %high.local
  %empty = icmp eq i64 %low, %high
  br i1 %empty, label %leave, label %look
look:  ; See whether the share has a ticket left. Its counter may still stand in an earlier stage.
  %count = phi i64 [0, %visit], [%count, %claim], [%count.next, %ran]
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %behind = icmp slt i64 %seen, %low
  %ticket = select i1 %behind, i64 %low, i64 %seen
  %available = icmp slt i64 %ticket, %high
  br i1 %available, label %claim, label %drained
claim:  ; Take that ticket, unless another thread is faster.
  %ticket.next = add i64 %ticket, 1
  %attempt = cmpxchg ptr %counter, i64 %seen, i64 %ticket.next monotonic monotonic
  %won = extractvalue {{i64, i1}} %attempt, 1
  %chunk = sub i64 %ticket, %first
  %calls.field = getelementptr ptr, ptr %stage, i64 1
  %calls = load ptr, ptr %calls.field
  %last.field = getelementptr ptr, ptr %stage, i64 2
  %last = load ptr, ptr %last.field
  br i1 %won, label %run, label %look
run:  ; Run this chunk of each call in the stage.
  %call = phi ptr [%calls, %claim], [%call.next, %run]
  %kernel = load ptr, ptr %call
  %arguments.field = getelementptr ptr, ptr %call, i64 1
  %arguments = load ptr, ptr %arguments.field
  call void %kernel(ptr %arguments, ptr %scratch, i64 %chunk)
  %call.next = getelementptr ptr, ptr %call, i64 2
  %more = icmp ult ptr %call.next, %last
  br i1 %more, label %run, label %ran
ran:
  %count.next = add i64 %count, 1
  br label %look
drained:
  %worked = icmp ne i64 %count, 0
  br i1 %worked, label %report, label %leave
report:  ; Count the tickets as done. The release makes their stores visible to the threads that wait.
  atomicrmw add ptr %done, i64 %count release
  br label %leave
leave:  ; Look for more work, unless the stage is done or all its shares have been visited.
  %progress = load atomic i64, ptr %done monotonic, align 8
  %unfinished = icmp slt i64 %progress, %end
  %unvisited = icmp slt i64 %visits.next, %threads
  %steals = and i1 %unfinished, %unvisited
  br i1 %steals, label %visit, label %advance
advance:  ; Go on to the next stage, or to the first stage of the next step.
  %wraps = icmp eq i64 %end.local, %tickets
  %following = getelementptr i64, ptr %stage, i64 3
  %stage.next = select i1 %wraps, ptr %stages, ptr %following
  %base.next = select i1 %wraps, i64 %end, i64 %base
  br label %enter
exit:
  {cpu["restore"].format("%saved")}
  ret void
}}
"""
