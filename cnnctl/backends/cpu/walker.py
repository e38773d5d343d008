"""The native loop that every thread runs to work through a step.

Work is numbered in tickets, one per chunk. A stage is a range of tickets that may run together, and may
start once all earlier tickets are done. A thread claims a ticket only when it can start on it, so a thread
that is asleep, late or descheduled between chunks holds nobody up.
"""

from __future__ import annotations

from cnnctl.kernels.cpu.target import Target

SPINS = 256
YIELDS = 4096
SLEEP_MICROSECONDS = 100

# How to read and write the floating-point control register, and its bits that flush denormals to zero.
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
# How to give way to other threads, and how to sleep.
POSIX = {
    "declare": "declare i32 @sched_yield()\ndeclare i32 @usleep(i32)",
    "yield": "call i32 @sched_yield()",
    "sleep": f"call i32 @usleep(i32 {SLEEP_MICROSECONDS})",
}
# Sleep() lasts until the next clock tick, 16 ms apart, so a thread waits on a high-resolution timer instead.
HIGH_RESOLUTION, TIMER_ALL_ACCESS = 2, 0x1F0003
WINDOWS = {
    "declare": f"""
@due = private constant i64 {-10 * SLEEP_MICROSECONDS}  ; in tenths of a microsecond, negative for "from now"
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


def walker_source(target: Target, name: str) -> str:
    """`void name(counters, stages, tickets per step, steps, scratch)`, which returns when all is done.

    `counters` holds the next ticket and, 128 bytes on, the number done. A stage is three words: the ticket
    it ends before, and the start and end of its calls. A call is a kernel and its arguments.
    """
    cpu, system = X86 if target.is_x86 else ARM, WINDOWS if "windows" in target.triple else POSIX
    return f"""
{cpu["declare"]}
{system["declare"]}
define void @{name}(ptr %next, ptr %stages, i64 %tickets, i64 %steps, ptr %scratch) nounwind {{
entry:
  %saved = alloca i64
  %flushing = alloca i64
  store i64 0, ptr %saved
  {cpu["save"]}
  %mode = load i64, ptr %saved
  %mode.flushing = or i64 %mode, {cpu["flush"]}
  store i64 %mode.flushing, ptr %flushing
  {cpu["restore"].format("%flushing")}
  %done = getelementptr i8, ptr %next, i64 128
  %total = mul i64 %tickets, %steps
  br label %enter
enter:
  %stage = phi ptr [%stages, %entry], [%stage.next, %advance]
  %base = phi i64 [0, %entry], [%base.next, %advance]
  %first = phi i64 [0, %entry], [%end, %advance]
  %end.local = load i64, ptr %stage
  %end = add i64 %base, %end.local
  br label %wait
wait:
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
open:
  %over = icmp sge i64 %first, %total
  br i1 %over, label %exit, label %look
look:
  %ticket = load atomic i64, ptr %next monotonic, align 8
  %available = icmp slt i64 %ticket, %end
  br i1 %available, label %claim, label %advance
claim:
  %ticket.next = add i64 %ticket, 1
  %attempt = cmpxchg ptr %next, i64 %ticket, i64 %ticket.next monotonic monotonic
  %won = extractvalue {{i64, i1}} %attempt, 1
  %chunk = sub i64 %ticket, %first
  %calls.field = getelementptr ptr, ptr %stage, i64 1
  %calls = load ptr, ptr %calls.field
  %last.field = getelementptr ptr, ptr %stage, i64 2
  %last = load ptr, ptr %last.field
  br i1 %won, label %run, label %look
run:
  %call = phi ptr [%calls, %claim], [%call.next, %run]
  %kernel = load ptr, ptr %call
  %arguments.field = getelementptr ptr, ptr %call, i64 1
  %arguments = load ptr, ptr %arguments.field
  call void %kernel(ptr %arguments, ptr %scratch, i64 %chunk)
  %call.next = getelementptr ptr, ptr %call, i64 2
  %more = icmp ult ptr %call.next, %last
  br i1 %more, label %run, label %report
report:
  atomicrmw add ptr %done, i64 1 release
  br label %look
advance:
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
