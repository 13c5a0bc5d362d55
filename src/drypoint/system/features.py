"""Which instructions this CPU runs, found without LLVM. Features go by LLVM's names."""

import ctypes
import functools

from drypoint.system.cpus import default_system, machine
from drypoint.system.libraries import c_library, require_support
from drypoint.system.memory import MappedCode

# void (u32 leaf, u32 subleaf, u32 registers[4]): each system's arguments go to eax, ecx and r8, and then `_CPUID` runs.
_ARGUMENTS = {
    "linux": bytes.fromhex("89f8 89f1 4989d0"),  # mov eax, edi; mov ecx, esi; mov r8, rdx
    "windows": bytes.fromhex("89c8 89d1"),  # mov eax, ecx; mov ecx, edx
}
_CPUID = bytes.fromhex(
    "53 0fa2"  # push rbx; cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; then ebx, ecx and edx after it
    "5b c3"  # pop rbx; ret
)
# u32 (): the registers that the operating system saves
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _HAS_XGETBV = 0x06, 0xE6, 1 << 27
_AT_HWCAP, _ASIMDDP = 16, 1 << 20  # how Linux tells of Arm's dot products

# Leaf, subleaf, register and the state that must be saved: the bit of each feature.
_FEATURES = {
    (1, 0, _ECX, 0): {"sse4.1": 19, "sse4.2": 20, "popcnt": 23},
    (1, 0, _ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, _EBX, 0): {"bmi": 3, "bmi2": 8},
    (7, 0, _EBX, _YMM): {"avx2": 5},
    (7, 0, _EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX, _ZMM): {"avx512vbmi": 1, "avx512vnni": 11},
    (7, 1, _EAX, _YMM): {"avxvnni": 4},
    (7, 1, _EAX, _ZMM): {"avx512bf16": 5},
}


@functools.cache
def cpu_features() -> frozenset[str]:
    """What the CPU says of itself. Under an emulator, /proc/cpuinfo describes the host."""
    require_support()
    if machine() != "x86_64":
        has_dot_products = c_library().getauxval(_AT_HWCAP) & _ASIMDDP
        return frozenset({"neon", "dotprod"} if has_dot_products else {"neon"})
    code = _ARGUMENTS[default_system()] + _CPUID
    memory = MappedCode(code + _XGETBV)
    instruction = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(memory.address)

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        instruction(leaf, subleaf, registers)
        return list(registers)

    saved = ctypes.CFUNCTYPE(ctypes.c_uint32)(memory.address + len(code))() if cpuid(1, 0)[_ECX] & _HAS_XGETBV else 0
    return frozenset(
        name
        for (leaf, subleaf, register, state), bits in _FEATURES.items()
        if leaf <= cpuid(0, 0)[_EAX] and saved & state == state
        for name, bit in bits.items()
        if cpuid(leaf, subleaf)[register] >> bit & 1
    )
