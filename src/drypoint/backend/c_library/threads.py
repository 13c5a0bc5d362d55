"""A handle's own workers. Unlike the process-wide pool of `codegen.pool`, they end when it is closed.

`parallel` makes the same loose promise as that pool's: workers that come before the caller is done take part.
"""

from drypoint.backend.c_library.writer import THREADS, Library, Routine
from drypoint.codegen.driver import MAX_THREADS, frame_of
from drypoint.codegen.llvm.builder import Index, Int, Pointer, Reg
from drypoint.ir.dtypes import DType

HANDLE = -1  # the word before a frame has the address of its handle
_CLOSING = -1  # in place of a number of seats
_PAUSES, _ROUNDS = 2048, 8  # a spinning thread offers its core after each round, and a worker sleeps after the last
_PAUSE = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ("llvm.aarch64.isb", "i32 15")}
_SEMAPHORE_BYTES, _CPU_SET_WORDS = 64, 16


def _load(word: Pointer) -> Int:
    return Int(word.k, word.k.emit(f"load atomic i64, {word} seq_cst, align 8"))


def _update(word: Pointer, operation: str, value: Index) -> Int:
    """Gives what the word held before."""
    return Int(word.k, word.k.emit(f"atomicrmw {operation} {word}, i64 {value} seq_cst"))


def _spin(k: Routine, turn: Int) -> None:
    k.call("void", *_PAUSE[k.library.machine])
    with k.when(k.test(turn % _PAUSES, "eq", _PAUSES - 1)):
        k.libc("i32", "sched_yield")


class Workers:
    """Their words in a handle, and their code. `seats` says how many more may join the task."""

    def __init__(self, library: Library) -> None:
        self._seats, self._finished, self._sleepers, self._task, self._team, self._started, self._process = (
            library.reserve(8) for _ in range(7)
        )
        self._semaphore, self._handles = library.reserve(_SEMAPHORE_BYTES), library.reserve(8 * MAX_THREADS)
        self._write_parallel(library)
        self._write_worker(library)

    def _wake(self, k: Routine) -> None:
        """A worker that counted itself but did not sleep leaves a post behind, which only prolongs a later spin."""
        for _ in k.loop(0, _update(k.model + self._sleepers, "xchg", 0)):
            k.libc("i32", "sem_post", k.model + self._semaphore)

    def _write_parallel(self, library: Library) -> None:
        k = Routine(library, "parallel", "ptr %task, ptr %team, i32 %threads, i32 %flags", "internal void")
        team = Pointer(k, "%team", DType.i64)
        model = k.model = (frame_of(team) + HANDLE).load_pointer(DType.i64)
        offered = Reg(k, "%threads", DType.i32).convert("sext", DType.i64).index - 1
        k.put(model + self._task, Pointer(k, "%task", DType.u8))
        k.put(model + self._team, team)
        _update(model + self._finished, "xchg", 0)
        _update(model + self._seats, "xchg", offered)
        self._wake(k)
        k.do(f"call void %task({team})")
        joined, turns = offered - _update(model + self._seats, "xchg", 0), [k.scalar(0)]
        with k.repeat(turns) as leave:
            leave(k.test(_load(model + self._finished), "eq", joined))
            _spin(k, turns[0].index)
            turns[0] = turns[0] + 1
        k.do("ret void")

    def _write_worker(self, library: Library) -> None:
        k = Routine(library, "worker", "ptr %model", "internal ptr")
        seats, turns = k.model + self._seats, [k.scalar(0)]
        with k.repeat(turns) as leave:
            leave(k.test(free := _load(seats), "eq", _CLOSING))
            _spin(k, turns[0].index)
            turns[0] = turns[0] + 1
            with k.when(k.test(free, "sgt", 0), turns):
                attempt = k.emit(f"cmpxchg {seats}, i64 {free}, i64 {free - 1} seq_cst seq_cst")
                with k.when(Reg(k, k.emit(f"extractvalue {{i64, i1}} {attempt}, 1"), DType.bool)):
                    task, team = ((k.model + word).load_pointer(DType.u8) for word in (self._task, self._team))
                    k.do(f"call void {task.text}({team})")
                    _update(k.model + self._finished, "add", 1)
                turns[0] = k.scalar(0)
            with k.when(turns[0] >= _PAUSES * _ROUNDS, turns):
                _update(k.model + self._sleepers, "add", 1)
                with k.when(k.test(_load(seats), "eq", 0)):
                    k.libc("i32", "sem_wait", k.model + self._semaphore)
                turns[0] = k.scalar(0)
        k.do("ret ptr null")

    def start(self, k: Routine) -> None:
        """If the system has no more threads to give, those that there are do the work."""
        k.libc("i32", "sem_init", k.model + self._semaphore, 0, 0)
        (k.model + self._process).to(DType.i32).store(Reg(k, k.libc("i32", "getpid"), DType.i32))
        for _ in k.loop(1, (k.model + THREADS).load_index()):
            started = (k.model + self._started).load_index()
            handle, worker = k.model + self._handles + started, Pointer(k, "@worker", DType.u8)
            with k.when(~k.nonzero(k.libc("i32", "pthread_create", handle, 0, worker, k.model))):
                k.put(k.model + self._started, started + 1)

    def stop(self, k: Routine) -> None:
        """A forked child has no workers to wait for."""
        _update(k.model + self._seats, "xchg", _CLOSING)
        self._wake(k)
        owner = (k.model + self._process).to(DType.i32).load()
        with k.when(~k.nonzero((owner - Reg(k, k.libc("i32", "getpid"), DType.i32)).text)):
            for number in k.loop(0, (k.model + self._started).load_index()):
                k.libc("i32", "pthread_join", (k.model + self._handles + number).load_index(), 0)
        k.libc("i32", "sem_destroy", k.model + self._semaphore)


def write_default_threads(library: Library) -> str:
    """`i64 ()`: `OMP_NUM_THREADS`, else the number of processors that this thread may use."""
    k = Routine(library, "default_threads", "", "internal i64")
    allowed, setting = (
        k.local(_CPU_SET_WORDS),
        Pointer(k, k.libc("ptr", "getenv", k.string("OMP_NUM_THREADS")), DType.u8),
    )
    with k.when(~k.is_null(setting)):
        asked = Int(k, k.libc("i64", "atol", setting))
        k.return_if(k.test(asked, "sgt", 0), f"i64 {asked}")
    k.libc("ptr", "memset", allowed, 0, 8 * _CPU_SET_WORDS)
    k.libc("i32", "sched_getaffinity", 0, 8 * _CPU_SET_WORDS, allowed)
    count = [k.scalar(0)]
    for word in k.loop(0, _CPU_SET_WORDS, 1, count):
        count[0] = count[0] + Reg(k, k.call("i64", "llvm.ctpop.i64", (allowed + word).load()), DType.i64)
    k.do(f"ret i64 {k.max(count[0].index, 1)}")
    return k.name
