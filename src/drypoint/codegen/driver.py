"""The function that runs a table of steps, and shares each one's items among threads. It is the same for every plan.

The caller runs steps alone until one is worth sharing. From there on one parallel region serves all the rest: the
first thread to enter leads, and posts each such step as a job. A job is cut into chunks, and each thread has its own
range of them, so that it meets the same data step after step; once that is done it takes from the others'. The leader
waits for chunks and never for threads, so a helper may come late, or not at all.
"""

from collections.abc import Iterator

from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.ir import plan
from drypoint.ir.dtypes import DType
from drypoint.ir.pointwise import where

# What a team shares, in words. `_JOB` is `epoch << 32 | step`, the step counted in words from `_REACH` before `_FIRST`,
# since a run that is resumed inside a loop jumps back past where it began. Each thread's claim is
# `epoch << 32 | chunks taken`, so none needs resetting. What changes has a cache line of its own.
_FRAME, _FIRST, _LAST, _STEP, _SIZE, _JOINED, _MODE, _JOB, _DONE, _CLAIMS = 0, 1, 2, 3, 4, 5, 6, 8, 16, 24
_LINE, MAX_THREADS = 8, 256
_EPOCH, _EPOCHS = 1 << 32, 1 << 30  # a team that has used up its epochs makes way for a new one
_REACH = _EPOCH // 2
_DISMISSED = -1
_SEARCH = 4  # the ranges that a helper looks into; the leader looks into all
_SPINS = 512  # between offers of the core to another thread


def emit_driver(module: Module, machine: str) -> None:
    """`i64 (frame, first step, end of the steps)`: 0, the number of the check that failed, or a pause or a break."""
    k = Function(module, plan.DRIVER, "ptr %frame, ptr %first, ptr %last", "i64")
    frame = Pointer(k, "%frame", DType.i64)
    team = Pointer(k, k.emit(f"alloca i64, i32 {_CLAIMS + _LINE * MAX_THREADS}, align 64"), DType.i64)
    (frame + plan.STATUS).store(k.scalar(0))
    for word, name in ((_FRAME, "%frame"), (_FIRST, "%first"), (_LAST, "%last"), (_STEP, "%first")):
        k.do(f"store ptr {name}, {team + word}")
    size = k.min((frame + plan.THREADS).load_index(), MAX_THREADS)
    (team + _SIZE).store(k.scalar(size))
    k.call("void", module.helper(_lead), team, "i1 false")
    with k.repeat() as leave:
        leave(~_unfinished(team, (team + _STEP).load_pointer(DType.i64)))
        for line in k.loop(_JOB, _CLAIMS + _LINE * size, _LINE):
            (team + line).store(k.scalar(0))
        (team + _JOINED).store(k.scalar(0))
        _save_mode(team + _MODE, machine)
        parallel, count = (frame + plan.PARALLEL).load_pointer(DType.u8), k.scalar(size).convert("trunc", DType.i32)
        k.do(f"call void {parallel.text}(ptr @{module.helper(_member, machine)}, {team}, {count}, i32 0)")
    k.do(f"ret {(frame + plan.STATUS).load()}")


def frame_of(team: Pointer) -> Pointer:
    """The frame of a run, from the argument that the driver gives to its parallel-region function."""
    return (team + _FRAME).load_pointer(DType.i64)


def _unfinished(team: Pointer, step: Pointer) -> Reg:
    k, frame, last = team.k, frame_of(team), (team + _LAST).load_pointer(DType.i64)
    return Reg(k, k.emit(f"icmp ne {step}, {last.text}"), DType.bool) & k.test(
        (frame + plan.STATUS).load_index(), "eq", 0
    )


def _save_mode(word: Pointer, machine: str) -> None:
    """Store this thread's floating-point mode, which says how to round and whether to flush subnormal numbers."""
    if machine == "x86_64":
        word.k.call("void", "llvm.x86.sse.stmxcsr", word)
    else:
        word.store(word.k.scalar(Int(word.k, word.k.call("i64", "llvm.aarch64.get.fpcr"))))


def _load_mode(word: Pointer, machine: str) -> None:
    if machine == "x86_64":
        word.k.call("void", "llvm.x86.sse.ldmxcsr", word)
    else:
        word.k.call("void", "llvm.aarch64.set.fpcr", word.load_index())


def _acquire(word: Pointer) -> Int:
    return Int(word.k, word.k.emit(f"load atomic i64, {word} acquire, align 8"))


def _release(word: Pointer, value: Index) -> None:
    word.k.do(f"store atomic i64 {value}, {word} release, align 8")


def _await(k: Function, word: Pointer, relation: str, value: Index) -> Int:
    """Spin until `word` stands in `relation` to `value`."""
    k.module.declarations["declare i32 @sched_yield()"] = None
    turns = [k.scalar(0)]
    with k.repeat(turns) as leave:
        leave(k.test(seen := _acquire(word), relation, value))
        if "avx2" in k.target.features:
            k.call("void", "llvm.x86.sse2.pause")
        turns[0] = turns[0] + 1
        with k.when(k.test(turns[0].index % _SPINS, "eq", 0)):
            k.call("i32", "sched_yield")
    return seen


def _chunks(step: Pointer) -> tuple[Int, Int, Index]:
    items, grain = (step + plan.ITEMS).load_index(), (step + plan.GRAIN).load_index()
    return items, grain, (items + grain - 1) // grain


def _lead(module: Module, name: str) -> None:
    """Run the steps from `_STEP`, and leave there the one at which it stopped. With no team, that is one to share."""
    k = Function(module, name, "ptr %team, i1 %together", "internal void")
    team, together = Pointer(k, "%team", DType.i64), Reg(k, "%together", DType.bool)
    frame, first, start = ((team + word).load_pointer(DType.i64) for word in (_FRAME, _FIRST, _STEP))
    size = (team + _SIZE).load_index()
    begin = (Int(k, k.emit(f"ptrtoint {start} to i64")) - Int(k, k.emit(f"ptrtoint {first} to i64"))) // 8
    began = _clock(k)
    state = [k.scalar(x) for x in (begin, began)]
    jobs = [k.scalar(0), k.scalar(0)]  # the latest epoch, and the chunks of all jobs so far
    with k.repeat(carried := state + jobs) as leave:
        position, before, *jobs = carried
        step = first + position.index
        leave(~_unfinished(team, step))
        kind, items, grain = ((step + word).load_index() for word in (plan.FUNCTION, plan.ITEMS, plan.GRAIN))
        native = k.test(kind, "ugt", plan.JUMP)
        shares = native & k.test(size, "sgt", 1) & k.test(items, "sge", grain * 2)
        leave(shares & (~together | (jobs[0] >= _EPOCHS)))
        with k.when(shares, jobs):
            jobs[:] = jobs[0] + 1, jobs[1] + k.scalar(_chunks(step)[2])
            _release(team + _JOB, job := jobs[0].index * _EPOCH + _REACH + position.index)
            k.call("void", module.helper(_work), team, job, 0, size)
        with k.when(native & ~shares & k.test(items, "sgt", 0)):
            _run(frame, step, 0, 0, items)
        with k.when(together & k.test((step + plan.DETACHED).load_index(), "eq", 0)):
            _await(k, team + _DONE, "eq", jobs[1].index)
        with k.when(k.test(kind, "eq", plan.PAUSE)):
            (frame + plan.STATUS).store(k.scalar(0 - items))
        distance = [(step + plan.LENGTH).load()]
        with k.when(k.test(kind, "eq", plan.JUMP), distance):
            word, offset = ((step + (plan.ARGUMENTS + i)).load_index() for i in range(2))
            holds = ((frame + word).load_pointer(DType.bool) + offset).load()
            distance[0] = where(holds, distance[0], k.scalar(items))
            with k.when(k.test(grain, "sgt", 1) & k.test(before.index - began, "ugt", grain)):
                following = Int(k, k.emit(f"ptrtoint {step + distance[0].index} to i64"))
                (frame + plan.STATUS).store(k.scalar(plan.BREAK - following))
        after = _clock(k)
        (step + plan.TICKS).store(k.scalar(k.max(after - before.index, 1)))
        carried[:] = position + distance[0], k.scalar(after), *jobs
    k.do(f"store {step}, {team + _STEP}\nret void")  # returning from the region waits for what is still running


def _clock(k: Function) -> Int:
    return Int(k, k.call("i64", "llvm.readcyclecounter"))


def _run(frame: Pointer, step: Pointer, thread: Index, begin: Index, end: Index) -> None:
    scratch = (frame + plan.SCRATCH).load_pointer(DType.u8) + (frame + plan.SCRATCH_STRIDE).load_index() * thread
    function = (step + plan.FUNCTION).load_pointer(DType.u8)
    frame.k.do(f"call void {function.text}({frame}, {step + plan.ARGUMENTS}, {scratch}, i64 {begin}, i64 {end})")


def _member(module: Module, name: str, machine: str) -> None:
    """One thread of a team. It computes in the caller's floating-point mode, and then takes its own back."""
    k = Function(module, name, "ptr %team", "internal void")
    team = Pointer(k, "%team", DType.i64)
    own_mode = Pointer(k, k.emit("alloca i64"), DType.i64)
    _save_mode(own_mode, machine)
    _load_mode(team + _MODE, machine)
    thread = Int(k, k.emit(f"atomicrmw add {team + _JOINED}, i64 1 monotonic"))
    with k.when(k.test(thread, "eq", 0)):
        k.call("void", module.helper(_lead), team, "i1 true")
        _release(team + _JOB, _DISMISSED)
    latest = [k.scalar(0)]
    with k.repeat(latest) as leave:
        job = _await(k, team + _JOB, "ne", latest[0].index)
        leave(k.test(job, "eq", _DISMISSED))
        k.call("void", module.helper(_work), team, job, thread, k.min((team + _SIZE).load_index(), _SEARCH))
        latest[0] = k.scalar(job)
    _load_mode(own_mode, machine)
    k.do("ret void")


def _work(module: Module, name: str) -> None:
    """Do what is left of a job in `ranges` ranges, this thread's own first."""
    k = Function(module, name, "ptr %team, i64 %job, i64 %thread, i64 %ranges", "internal void")
    team, job, thread = Pointer(k, "%team", DType.i64), Int(k, "%job"), Int(k, "%thread")
    frame, size = frame_of(team), (team + _SIZE).load_index()
    step = (team + _FIRST).load_pointer(DType.i64) + (job % _EPOCH - _REACH)
    items, grain, chunks = _chunks(step)
    done = [k.scalar(0)]
    for turn in k.loop(0, Int(k, "%ranges"), 1, done):
        owner = (thread + turn) % size
        first, stop = ((chunks * (owner + i) + size - 1) // size for i in range(2))
        for taken, count in _claims(team + (_CLAIMS + owner * _LINE), job // _EPOCH * _EPOCH, stop - first, done):
            _run(frame, step, thread, (first + taken) * grain, k.min((first + taken + count) * grain, items))
            done[0] = done[0] + k.scalar(count)
    with k.when(done[0] > 0):
        k.emit(f"atomicrmw add {team + _DONE}, {done[0]} release")
    k.do("ret void")


def _claims(claim: Pointer, epoch: Index, total: Index, carried: list[Reg]) -> Iterator[tuple[Index, Index]]:
    """(first, count) of ever smaller parts of a range. A claim of a later epoch reads as more than all of it."""
    k = claim.k
    with k.repeat(carried) as leave:
        seen = _acquire(claim)
        taken = k.max(seen - epoch, 0)
        leave(k.test(taken, "sge", total))
        count = k.max((total - taken) // 4, 1)
        attempt = k.emit(f"cmpxchg {claim}, i64 {seen}, i64 {epoch + taken + count} monotonic monotonic")
        with k.when(Reg(k, k.emit(f"extractvalue {{i64, i1}} {attempt}, 1"), DType.bool), carried):
            yield taken, count
