"""The functions that open and close a handle, and tell its error."""

from collections.abc import Sequence

from drypoint.backend.c_library.memory import release, try_to_grow
from drypoint.backend.c_library.processors import write_choice
from drypoint.backend.c_library.state import Tensors
from drypoint.backend.c_library.threads import Workers, write_default_threads
from drypoint.backend.c_library.writer import ADDRESS, BLOCK_WORDS, CPU, ERROR, OWN_BLOCK, THREADS, Library, Routine
from drypoint.codegen.driver import MAX_THREADS
from drypoint.codegen.llvm.builder import Int, Reg
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Target


def write_lifetime(
    library: Library, targets: Sequence[Target], openers: Sequence[Sequence[str]], tensors: Tensors, workers: Workers
) -> None:
    """`openers` has, for each target, the routines that set up its entry points. The handle's layout is complete."""
    name, choose_cpu = library.name, write_choice(library, targets)
    k = Routine(library, f"{name}_open", "i32 %threads", "ptr")
    block, asked = k.local(BLOCK_WORDS), Reg(k, "%threads", DType.i32).convert("sext", DType.i64)
    cpu = Int(k, k.call("i64", choose_cpu))
    k.return_if(k.test(cpu, "slt", 0) | (asked < 0), "ptr null")
    block.store(k.scalar(0).widen(BLOCK_WORDS))
    k.return_if(~try_to_grow(k, block, 8 * library.words), "ptr null")
    k.model = (block + ADDRESS).load_pointer(DType.i64)
    (k.model + OWN_BLOCK).store(block.load(BLOCK_WORDS))
    threads = [asked]
    with k.when(k.test(asked.index, "eq", 0), threads):
        threads[0] = Reg(k, k.call("i64", write_default_threads(library)), DType.i64)
    k.put(k.model + THREADS, k.min(threads[0].index, MAX_THREADS))
    k.put(k.model + CPU, cpu)
    tensors.restore(k, is_new=True)
    k.call("void", f"{name}_seed", k.model, 0)
    workers.start(k)
    for number, routines in enumerate(openers):
        with k.when(k.test(cpu, "eq", number)):
            for routine in routines:
                with k.when(k.nonzero(k.call("i32", routine, k.model))):
                    k.call("void", f"{name}_close", k.model)
                    k.do("ret ptr null")
    k.do(f"ret {k.model}")

    k = Routine(library, f"{name}_close", result="void")
    k.return_if(k.is_null(k.model), "void")
    workers.stop(k)
    for position in k.loop(0, len(library.blocks)):
        release(k, k.model + (k.table(library.blocks) + position).load_index())
    release(k, k.model + OWN_BLOCK)
    k.do("ret void")

    k = Routine(library, f"{name}_error", result="ptr")
    k.return_if(~k.is_null(k.model), str(k.model + ERROR))
    held = ", ".join(target.name for target in targets)
    no_code = f"the library has no code for this CPU, only for {held}; build it with --target {library.machine} too"
    k.return_if(k.test(Int(k, k.call("i64", choose_cpu)), "slt", 0), str(k.string(no_code)))
    k.do(f"ret {k.string(f'the model is NULL: {name}_open got a negative number of threads, or ran out of memory')}")
