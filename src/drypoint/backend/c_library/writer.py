"""What all of a library's generated functions share: its constant data, the layout of a handle, and errors.

A handle is one mapping, in which everything of a fixed size has a fixed place, counted in 64-bit words. Text and
tables go in the data beside the weights, so no name from a model reaches the compiler.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.pointwise import emit_pointwise
from drypoint.codegen.targets import TARGETS
from drypoint.ir.dtypes import DType
from drypoint.ir.plan import ALIGNMENT

# The numbers of `DRY_BOOL` and the rest. Programs are compiled against them, so new ones go last.
DTYPES = [DType[name] for name in "bool u8 i8 i16 i32 i64 f32 f64 f16 bf16 u16 u32 u64 c64 c128".split()]
# A `dry_tensor`, in words. Its second word has the dtype and the rank, in 32 bits each.
DATA, KIND, SHAPE, TENSOR_WORDS = range(4)
# A block of memory that can grow: its mapping and that one's length, then the aligned part and that one's length.
MAPPING, LENGTH, ADDRESS, SIZE, BLOCK_WORDS = range(5)
# The start of a handle: the block that it lies in, its threads, the number of its CPU's code, and its seed.
OWN_BLOCK, THREADS, CPU, SEED, ERROR = 0, 4, 5, 6, 8
ERROR_BYTES = 1024


class Library:
    """A library that is being written. `words` of a handle have been given out so far, `blocks` among them."""

    def __init__(self, name: str, machine: str) -> None:
        self.name, self.machine, self.module = name, machine, Module(TARGETS["portable"], emit_pointwise)
        self.prefix = f"drypoint.{name}."  # of the symbols that only its own objects use
        self.words = ERROR + ERROR_BYTES // 8
        self.blocks: list[int] = []
        self.data: list[Any] = []
        self._data_size = 0
        self._stored: dict[bytes, int] = {}
        self._numbers = itertools.count()
        self.declare(f"@{self.prefix}data = external hidden constant i8")
        self.declare(f"@data = internal global ptr @{self.prefix}data")  # the data may be too far away to address

    def declare(self, line: str) -> None:
        self.module.declarations[line] = None

    def unused_name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def store(self, contents: bytes | np.ndarray) -> int:
        """The offset of `contents` in the data. An array, which is flat bytes, is aligned for kernels."""
        if isinstance(contents, bytes) and contents in self._stored:
            return self._stored[contents]
        padding = bytes(-self._data_size % (8 if isinstance(contents, bytes) else ALIGNMENT))
        offset = self._data_size + len(padding)
        self.data += [padding, contents]
        self._data_size = offset + len(contents)
        if isinstance(contents, bytes):
            self._stored[contents] = offset
        return offset

    def store_text(self, text: str) -> int:
        return self.store(text.encode(errors="backslashreplace") + b"\0")

    def store_words(self, words: Iterable[int]) -> int:
        return self.store(np.array(list(words), "<i8").tobytes())

    def reserve(self, size: int) -> int:
        """The word of a handle at which `size` bytes start, aligned for kernels. They are zeros at first."""
        start = self.words + -self.words % (ALIGNMENT // 8)
        self.words = start + -(-size // 8)
        return start

    def reserve_block(self) -> int:
        self.blocks.append(self.reserve(8 * BLOCK_WORDS))
        return self.blocks[-1]


class Routine(Function):
    """A function of a library. Most take a handle, as `%model`, and give 0 unless they have written an error in it."""

    def __init__(self, library: Library, name: str, parameters: str = "ptr %model", result: str = "internal i32"):
        super().__init__(library.module, name, parameters, result)
        self.library, self.name, self.model = library, name, Pointer(self, "%model", DType.i64)

    def data(self, offset: Index, dtype: DType = DType.u8) -> Pointer:
        return (Pointer(self, "@data", DType.i64).load_pointer(DType.u8) + offset).to(dtype)

    def string(self, text: str) -> Pointer:
        return self.data(self.library.store_text(text))

    def table(self, words: Iterable[int]) -> Pointer:
        return self.data(self.library.store_words(words), DType.i64)

    def local(self, words: int) -> Pointer:
        """Room on the stack. Ask for it before any branch."""
        return Pointer(self, self.emit(f"alloca i64, i32 {max(words, 1)}"), DType.i64)

    def address(self, pointer: Pointer) -> Int:
        return Int(self, self.emit(f"ptrtoint {pointer} to i64"))

    def is_null(self, pointer: Pointer) -> Reg:
        return self.test(self.address(pointer), "eq", 0)

    def put(self, place: Pointer, value: Index | Pointer) -> None:
        self.do(f"store {value if isinstance(value, Pointer) else self.scalar(value)}, {place}")

    def libc(self, result: str, name: str, *arguments: Index | Pointer) -> str:
        """Call a function of the C library. An `int` argument may be given as a word, on both machines."""
        types = ", ".join("ptr" if isinstance(each, Pointer) else "i64" for each in arguments)
        self.library.declare(f"declare {result} @{name}({types}) nobuiltin")
        return self.call(result, name, *arguments)

    def nonzero(self, status: str) -> Reg:
        """Whether an `i32` is not 0."""
        return Reg(self, self.emit(f"icmp ne i32 {status}, 0"), DType.bool)

    def return_if(self, condition: Reg, result: str) -> None:
        with self.when(condition):
            self.do(f"ret {result}")

    def fail_if(self, condition: Reg, pattern: str, *values: str | Index | Pointer) -> None:
        """Return 1 with an error if `condition`. `pattern` is ours, for `printf`; users' text goes among `values`."""
        self.library.declare("declare i32 @snprintf(ptr, i64, ptr, ...) nobuiltin")
        with self.when(condition):
            arguments = [self.string(each) if isinstance(each, str) else each for each in (pattern, *values)]
            self.call("i32 (ptr, i64, ptr, ...)", "snprintf", self.model + ERROR, ERROR_BYTES, *arguments)
            self.do("ret i32 1")

    def attempt(self, name: str) -> None:
        """Call another routine on the handle, and fail if it does."""
        self.return_if(self.nonzero(self.call("i32", name, self.model)), "i32 1")

    def succeed(self) -> str:
        """End the function. Gives its name."""
        self.do("ret i32 0")
        return self.name
