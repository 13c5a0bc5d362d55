"""A thread pool for processes that have no OpenMP. `runtime.native.threads` starts its workers.

`parallel` has the signature of `GOMP_parallel`, and a looser promise: the function runs on the caller and on up to
`threads - 1` workers, those that come before the caller is done. So a sleeping or descheduled worker delays nobody.
"""

from drypoint.system import cpus

# Each round of spinning takes some tens of microseconds. A worker sleeps after this many with no work.
_PAUSES, _ROUNDS = 2048, 8

# For each machine: how to pause in a spin, and the number of the futex call.
_MACHINES = {"x86_64": ("@llvm.x86.sse2.pause()", 202), "aarch64": ("@llvm.aarch64.isb(i32 15)", 98)}


# On Windows, torch has Intel's OpenMP, which lacks `GOMP_parallel` there. This function stands in for it.
_IN_OPENMP = """
declare i32 @__kmpc_global_thread_num(ptr)
declare void @__kmpc_push_num_threads(ptr, i32, i32)
declare void @__kmpc_fork_call(ptr, i32, ptr, ...)

@source = internal constant [23 x i8] c";unknown;unknown;0;0;;\\00"
; OpenMP's ident_t. Its last field points to the text above, but the loader writes no absolute addresses.
@place = internal global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 0, ptr null}

define internal void @member(ptr %thread, ptr %bound, ptr %task, ptr %argument) nounwind {
  call void %task(ptr %argument)
  ret void
}

define void @parallel_in_openmp(ptr %task, ptr %argument, i32 %threads, i32 %flags) nounwind {
  store ptr @source, ptr getelementptr (i8, ptr @place, i64 16)
  %thread = call i32 @__kmpc_global_thread_num(ptr @place)
  call void @__kmpc_push_num_threads(ptr @place, i32 %thread, i32 %threads)
  call void (ptr, i32, ptr, ...) @__kmpc_fork_call(ptr @place, i32 2, ptr @member, ptr %task, ptr %argument)
  ret void
}
"""


def host_pool_text() -> str:
    return pool_text(cpus.machine(), cpus.default_system())


def pool_text(machine: str, system: str = "linux") -> str:
    pause, futex = _MACHINES[machine]
    if system == "windows":
        declarations = f"""{_IN_OPENMP}
@no_seats = internal constant i32 0
declare void @WakeByAddressAll(ptr)
declare i32 @WaitOnAddress(ptr, ptr, i64, i32)"""
        wake = "call void @WakeByAddressAll(ptr @seats)"
        sleep = "call i32 @WaitOnAddress(ptr @seats, ptr @no_seats, i64 4, i32 -1)"
    else:
        declarations = "declare i64 @syscall(i64, ...)"
        wake = f"call i64 (i64, ...) @syscall(i64 {futex}, ptr @seats, i32 129, i32 %offered)  ; FUTEX_WAKE_PRIVATE"
        sleep = f"call i64 (i64, ...) @syscall(i64 {futex}, ptr @seats, i32 128, i32 0, ptr null)  ; FUTEX_WAIT_PRIVATE"
    return f"""
@busy = internal global i32 0, align 128      ; a caller has the pool; another one works alone meanwhile
@seats = internal global i32 0, align 128     ; how many more workers may join; they sleep on this word
@task = internal global ptr null
@argument = internal global ptr null
@finished = internal global i32 0, align 128
@sleepers = internal global i32 0, align 128

{declarations}
declare i32 @sched_yield()

; One turn of a spin. Between rounds it lets another thread have the core.
define internal void @wait(i32 %turn) nounwind {{
  call void {pause}
  %place = urem i32 %turn, {_PAUSES}
  %last = icmp eq i32 %place, {_PAUSES - 1}
  br i1 %last, label %yield, label %exit
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret void
}}

define void @parallel(ptr %task, ptr %argument, i32 %threads, i32 %flags) nounwind {{
  %taken = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %offer, label %alone
alone:
  call void %task(ptr %argument)
  ret void
offer:
  %offered = sub i32 %threads, 1
  store ptr %task, ptr @task
  store ptr %argument, ptr @argument
  store atomic i32 0, ptr @finished monotonic, align 4
  store atomic i32 %offered, ptr @seats seq_cst, align 4
  %sleepers = load atomic i32, ptr @sleepers seq_cst, align 4
  %awake = icmp eq i32 %sleepers, 0
  br i1 %awake, label %work, label %wake
wake:
  {wake}
  br label %work
work:
  call void %task(ptr %argument)
  %left = atomicrmw xchg ptr @seats, i32 0 acq_rel
  %joined = sub i32 %offered, %left
  br label %join
join:
  %turn = phi i32 [0, %work], [%next, %spin]
  %finished = load atomic i32, ptr @finished acquire, align 4
  %all = icmp eq i32 %finished, %joined
  br i1 %all, label %exit, label %spin
spin:
  call void @wait(i32 %turn)
  %next = add i32 %turn, 1
  br label %join
exit:
  store atomic i32 0, ptr @busy release, align 4
  ret void
}}

define ptr @worker(ptr %unused) nounwind {{
entry:
  br label %look
look:
  %turn = phi i32 [0, %entry], [%turn, %sit], [0, %work], [%next, %spin], [0, %sleep]
  %seats = load atomic i32, ptr @seats monotonic, align 4
  %some = icmp sgt i32 %seats, 0
  br i1 %some, label %sit, label %spin
sit:
  %fewer = sub i32 %seats, 1
  %attempt = cmpxchg ptr @seats, i32 %seats, i32 %fewer acq_rel monotonic
  %seated = extractvalue {{i32, i1}} %attempt, 1
  br i1 %seated, label %work, label %look
work:
  %task = load ptr, ptr @task
  %argument = load ptr, ptr @argument
  call void %task(ptr %argument)
  atomicrmw add ptr @finished, i32 1 release
  br label %look
spin:
  call void @wait(i32 %turn)
  %next = add i32 %turn, 1
  %patient = icmp ult i32 %next, {_PAUSES * _ROUNDS}
  br i1 %patient, label %look, label %sleep
sleep:
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  {sleep}
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  br label %look
}}
"""
