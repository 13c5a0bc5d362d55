"""Which instructions this CPU runs, found without LLVM. Features go by LLVM's names."""

import ctypes
import functools

from drypoint.system.cpus import default_system, machine
from drypoint.system.libraries import c_library, require_support
from drypoint.system.memory import MappedCode

# void (u32 leaf, u32 subleaf, u32 registers[4]): each system's arguments go to eax, ecx and r8, and then `CPUID` runs.
CPUID_ARGUMENTS = {
    "linux": bytes.fromhex("89f8 89f1 4989d0"),  # mov eax, edi; mov ecx, esi; mov r8, rdx
    "windows": bytes.fromhex("89c8 89d1"),  # mov eax, ecx; mov ecx, edx
}
CPUID = bytes.fromhex(
    "53 0fa2"  # push rbx; cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; then ebx, ecx and edx after it
    "5b c3"  # pop rbx; ret
)
# u32 (): the registers that the operating system saves
XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

EAX, EBX, ECX, EDX = range(4)
_YMM, _ZMM, HAS_XGETBV = 0x06, 0xE6, 1 << 27
AT_HWCAP, ASIMDDP = 16, 1 << 20  # how Linux tells of Arm's dot products

# Leaf, subleaf, register and the state that must be saved: the bit of each feature.
FEATURES = {
    (1, 0, ECX, 0): {"sse4.1": 19, "sse4.2": 20, "popcnt": 23},
    (1, 0, ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, EBX, 0): {"bmi": 3, "bmi2": 8},
    (7, 0, EBX, _YMM): {"avx2": 5},
    (7, 0, EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX, _ZMM): {"avx512vbmi": 1, "avx512vnni": 11},
    (7, 1, EAX, _YMM): {"avxvnni": 4},
    (7, 1, EAX, _ZMM): {"avx512bf16": 5},
}


@functools.cache
def cpu_features() -> frozenset[str]:
    """What the CPU says of itself. Under an emulator, /proc/cpuinfo describes the host."""
    require_support()
    if machine() != "x86_64":
        has_dot_products = c_library().getauxval(AT_HWCAP) & ASIMDDP
        return frozenset({"neon", "dotprod"} if has_dot_products else {"neon"})
    code = CPUID_ARGUMENTS[default_system()] + CPUID
    memory = MappedCode(code + XGETBV)
    instruction = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(memory.address)

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        instruction(leaf, subleaf, registers)
        return list(registers)

    saved = ctypes.CFUNCTYPE(ctypes.c_uint32)(memory.address + len(code))() if cpuid(1, 0)[ECX] & HAS_XGETBV else 0
    return frozenset(
        name
        for (leaf, subleaf, register, state), bits in FEATURES.items()
        if leaf <= cpuid(0, 0)[EAX] and saved & state == state
        for name, bit in bits.items()
        if cpuid(leaf, subleaf)[register] >> bit & 1
    )
