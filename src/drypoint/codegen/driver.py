"""The function that runs a table of steps, and shares each one's items among threads. It is the same for every plan."""

from drypoint.codegen.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.ir import plan
from drypoint.ir.dtypes import DType
from drypoint.ir.pointwise import where

# What the threads of one step share, in words. The counters have a cache line of their own.
_FRAME, _STEP, _JOINED, _CLAIMED, _WORDS = 0, 1, 8, 9, 24


def emit_driver(module: Module) -> None:
    """`i64 (frame, first step, end of the steps)`: 0, the number of the check that failed, or what a pause returns."""
    k = Function(module, plan.DRIVER, "ptr %frame, ptr %first, ptr %last", "i64")
    frame = Pointer(k, "%frame", DType.i64)
    shared = Pointer(k, k.emit(f"alloca i64, i32 {_WORDS}, align 64"), DType.i64)
    (frame + plan.STATUS).store(k.scalar(0))
    threads = (frame + plan.THREADS).load_index()
    began = k.call("i64", "llvm.readcyclecounter")
    k.do("br label %test\ntest:\n%step = phi ptr [%first, %entry], [%next, %done]")
    k.do(f"%before = phi i64 [{began}, %entry], [%after, %done]")
    step, status = Pointer(k, "%step", DType.i64), (frame + plan.STATUS).load_index()
    more = Reg(k, k.emit("icmp ne ptr %step, %last"), DType.bool) & k.test(status, "eq", 0)
    k.do(f"br {more}, label %body, label %exit\nbody:")
    items, grain = (step + plan.ITEMS).load_index(), (step + plan.GRAIN).load_index()
    kind, distance = (step + plan.FUNCTION).load_index(), [(step + plan.LENGTH).load()]
    with k.when(k.test(kind, "eq", plan.PAUSE)):
        (frame + plan.STATUS).store(k.scalar(0 - items))
    with k.when(k.test(kind, "eq", plan.JUMP), distance):
        word, offset = ((step + (plan.ARGUMENTS + i)).load_index() for i in range(2))
        distance[0] = where(((frame + word).load_pointer(DType.bool) + offset).load(), distance[0], k.scalar(items))
    items = k.choose(k.test(kind, "ugt", plan.JUMP), items, 0)
    shares = k.test(threads, "sgt", 1) & k.test(items, "sge", grain * 2)
    with k.when(shares):
        k.do(f"store ptr %frame, {shared + _FRAME}\nstore ptr %step, {shared + _STEP}")
        for counter in (_JOINED, _CLAIMED):
            (shared + counter).store(k.scalar(0))
        parallel, count = (frame + plan.PARALLEL).load_pointer(DType.u8), k.scalar(threads).convert("trunc", DType.i32)
        k.do(f"call void {parallel.text}(ptr @{module.helper(_worker)}, {shared}, {count}, i32 0)")
    with k.when(~shares & k.test(items, "sgt", 0)):
        _run(frame, step, 0, 0, items)
    k.do("br label %done\ndone:\n%after = call i64 @llvm.readcyclecounter()")
    (step + plan.TICKS).store(k.scalar(k.max(Int(k, "%after") - Int(k, "%before"), 1)))
    k.do(f"%next = getelementptr i64, ptr %step, {distance[0]}")
    k.do(f"br label %test\nexit:\nret i64 {status}")


def _run(frame: Pointer, step: Pointer, thread: Index, begin: Index, end: Index) -> None:
    scratch = (frame + plan.SCRATCH).load_pointer(DType.u8) + (frame + plan.SCRATCH_STRIDE).load_index() * thread
    function = (step + plan.FUNCTION).load_pointer(DType.u8)
    frame.k.do(f"call void {function.text}({frame}, {step + plan.ARGUMENTS}, {scratch}, i64 {begin}, i64 {end})")


def _worker(module: Module, name: str) -> None:
    """Claim tasks until none is left."""
    k = Function(module, name, "ptr %shared", "internal void")
    shared = Pointer(k, "%shared", DType.i64)

    def claim(counter: int, amount: Index) -> Int:
        return Int(k, k.emit(f"atomicrmw add {shared + counter}, i64 {amount} monotonic"))

    frame, step = (shared + _FRAME).load_pointer(DType.i64), (shared + _STEP).load_pointer(DType.i64)
    items, grain, thread = (step + plan.ITEMS).load_index(), (step + plan.GRAIN).load_index(), claim(_JOINED, 1)
    k.do("br label %claim\nclaim:")
    begin = claim(_CLAIMED, grain)
    k.do(f"br {k.test(begin, 'slt', items)}, label %work, label %exit\nwork:")
    _run(frame, step, thread, begin, k.min(begin + grain, items))
    k.do("br label %claim\nexit:\nret void")
