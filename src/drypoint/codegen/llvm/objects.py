"""From LLVM text to object code. Several texts are compiled side by side."""

import contextlib
import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import binding

from drypoint.codegen.targets import triple_of
from drypoint.system import cpus

_idle_machines: defaultdict[tuple[tuple[str, ...], str], list[Any]] = defaultdict(list)


def build_object(text: str, features: tuple[str, ...] = (), triple: str = "") -> bytes:
    """`triple` is LLVM's name for a platform other than this one."""
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.verify()  # LLVM would abort the process on a malformed module
        with _machine(features, triple or triple_of(cpus.machine(), cpus.default_system())) as machine:
            return _emit(machine, module)


def build_objects(texts: Sequence[str], features: tuple[str, ...], triple: str) -> list[bytes]:
    """An object for each text, made on one thread for each core. No thread outlives the call."""
    waiting = deque(sorted(range(len(texts)), key=lambda number: -len(texts[number])))
    objects: dict[int, bytes] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                number = waiting.popleft()
                objects[number] = build_object(texts[number], features, triple)

    def assist() -> None:
        with contextlib.suppress(Exception):  # the caller meets it again below
            work()

    assistants = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is shutting down, or the system has no more threads
            for _ in range(min(len(texts), cpus.default_threads()) - 1):
                (thread := threading.Thread(target=assist, name="drypoint-llvm")).start()
                assistants.append(thread)
        work()
    finally:
        waiting.clear()
        for thread in assistants:
            thread.join()
    return [objects.get(number) or build_object(text, features, triple) for number, text in enumerate(texts)]


@contextlib.contextmanager
def _machine(features: tuple[str, ...], triple: str) -> Iterator[Any]:
    """One of LLVM's target machines, which no other thread uses meanwhile."""
    idle = _idle_machines[features, triple]
    try:
        machine = idle.pop()
    except IndexError:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        tuning = ["fast-dpwssd"] if any("vnni" in feature for feature in features) else []  # or LLVM splits that in two
        tuning += ["prfchw"] if "avx2" in features else []  # the few such CPUs that lack it take it for no instruction
        # On Ice Lake, AVX-512's gathers and scatters are slower than a load or a store for each lane.
        tuning += ["prefer-no-gather", "prefer-no-scatter"] if "avx512f" in features else []
        enabled = ",".join(f"+{feature}" for feature in (*features, *tuning))
        target = binding.Target.from_triple(triple)
        machine = target.create_target_machine(features=enabled, opt=2, reloc="pic", codemodel="small")
    yield machine
    idle.append(machine)


def _emit(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, without the one lock that llvmlite holds for every call.

    LLVM needs none for a module that has a context and a machine to itself.
    """
    library = binding.ffi.lib
    with binding.ffi.OutputString() as error:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)
