"""Blocks of memory that a handle maps as its calls need them. They only grow, so a steady call allocates nothing."""

from drypoint.backend.c_library.writer import ADDRESS, LENGTH, MAPPING, SIZE, Library, Routine
from drypoint.codegen.llvm.builder import Index, Int, Pointer, Reg
from drypoint.ir.dtypes import DType
from drypoint.runtime.native.arenas import LARGE

MAX_BYTES = 1 << 47  # no address space is larger, and sums of such sizes cannot overflow
_PAGE, _HUGE_PAGE = 4096, 2 << 20
_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, _MADV_HUGEPAGE = 0x3, 0x22, 14


def release(k: Routine, block: Pointer) -> None:
    """Unmap a block, which may lie inside its own memory."""
    mapping, length = (block + MAPPING).load_index(), (block + LENGTH).load_index()
    with k.when(k.test(length, "ne", 0)):
        k.put(block + LENGTH, 0)
        k.put(block + SIZE, 0)
        k.libc("i32", "munmap", mapping, length)


def try_to_grow(k: Routine, block: Pointer, size: Index) -> Reg:
    """Whether the block has `size` bytes now. If it had fewer, its contents are lost, and the new ones are zeros."""
    return Reg(k, k.call("i1", "grow", block, k.max(size, 1)), DType.bool)


def memory_for(k: Routine, block: int, size: Index) -> Int:
    """The address of `size` bytes in the handle's block at that word. The routine fails if there is no room."""
    k.fail_if(~try_to_grow(k, k.model + block, size), "can't allocate memory: the program needs %lld bytes", size)
    return (k.model + (block + ADDRESS)).load_index()


def write_grow(library: Library) -> None:
    k = Routine(library, "grow", "ptr %block, i64 %size", "internal i1")
    block, size = Pointer(k, "%block", DType.i64), Int(k, "%size")
    held = (block + SIZE).load_index()
    k.return_if(k.test(size, "sle", held), "i1 true")
    release(k, block)
    wanted = k.max(size, held + held // 2)
    is_large = k.test(wanted, "sge", LARGE)
    unit = k.choose(is_large, _HUGE_PAGE, _PAGE)
    usable = (wanted + unit - 1) // unit * unit
    length = usable + unit - _PAGE
    mapping = Int(k, k.libc("i64", "mmap", 0, length, _READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, -1, 0))
    k.return_if(k.test(mapping, "eq", -1), "i1 false")
    with k.when(is_large):
        k.libc("i32", "madvise", mapping, length, _MADV_HUGEPAGE)
    for word, value in {
        MAPPING: mapping,
        LENGTH: length,
        ADDRESS: (mapping + unit - 1) // unit * unit,
        SIZE: usable,
    }.items():
        k.put(block + word, value)
    k.do("ret i1 true")
