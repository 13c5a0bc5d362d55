"""Choose among a library's CPUs when it is opened, by the same table of features as the Python runtime."""

from collections.abc import Sequence

from drypoint.backend.c_library.writer import Library, Routine
from drypoint.codegen.llvm.builder import Index, Int, Reg
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Target
from drypoint.system import features


def write_choice(library: Library, targets: Sequence[Target]) -> str:
    """`i64 ()`: the position of the target that uses the most of this CPU, or -1."""
    k = Routine(library, "choose_cpu", "", "internal i64")
    present = _x86_features(k) if library.machine == "x86_64" else _arm_features(k)
    chosen: Index = -1
    for number, target in sorted(enumerate(targets), key=lambda pair: len(pair[1].features)):
        runs = k.literal(True, DType.bool)
        for feature in target.features:
            runs &= present[feature]
        chosen = k.choose(runs, number, chosen)
    k.do(f"ret i64 {chosen}")
    return k.name


def _has_bits(value: Reg, bits: int) -> Reg:
    return value.k.test((value & bits).index, "eq", bits)


def _arm_features(k: Routine) -> dict[str, Reg]:
    capabilities = k.scalar(Int(k, k.libc("i64", "getauxval", features.AT_HWCAP)))
    return {"neon": k.literal(True, DType.bool), "dotprod": _has_bits(capabilities, features.ASIMDDP)}


def _define(library: Library, signature: str, code: bytes) -> None:
    """A function that is given as machine code. Inline assembly would need an assembler for that machine."""
    listed = ", ".join(f"i8 {byte}" for byte in code)
    library.declare(f"define internal {signature} naked prologue [{len(code)} x i8] [{listed}] {{ unreachable }}")


def _x86_features(k: Routine) -> dict[str, Reg]:
    _define(k.library, "void @cpuid(i32, i32, ptr)", features.CPUID_ARGUMENTS["linux"] + features.CPUID)
    _define(k.library, "i32 @xgetbv()", features.XGETBV)
    registers = k.local(2).to(DType.i32)

    def cpuid(leaf: int, subleaf: int, register: int) -> Reg:
        k.call("void", "cpuid", f"i32 {leaf}", f"i32 {subleaf}", registers)
        return (registers + register).load().convert("zext", DType.i64)

    last_leaf, saved = cpuid(0, 0, features.EAX), [k.scalar(0)]
    with k.when(_has_bits(cpuid(1, 0, features.ECX), features.HAS_XGETBV), saved):
        saved[0] = Reg(k, k.call("i32", "xgetbv"), DType.i32).convert("zext", DType.i64)
    present: dict[str, Reg] = {}
    for (leaf, subleaf, register, state), bits in features.FEATURES.items():
        usable, value = (last_leaf >= leaf) & _has_bits(saved[0], state), cpuid(leaf, subleaf, register)
        present |= {name: usable & _has_bits(value, 1 << bit) for name, bit in bits.items()}
    return present
