"""Where a library keeps its tensors, and the functions that reset, seed and read them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from drypoint.backend.c_library.writer import DATA, DTYPES, ERROR, KIND, SEED, SHAPE, Library, Routine
from drypoint.codegen.llvm.builder import Int, Pointer
from drypoint.ir.dtypes import DType
from drypoint.runtime.arrays import TWISTER_FACTOR, TWISTER_START, TWISTER_WORDS, seeded_state
from drypoint.runtime.format.safetensors import Stored


class _Row(NamedTuple):
    """A tensor that can be asked for by name. Offsets are in the data, but `start` is in the handle if it `changes`."""

    name: int
    changes: int
    start: int
    kind: int
    shape: int


def kind_word(dtype: DType, rank: int) -> int:
    """The word of a `dry_tensor` that has its dtype and its rank."""
    return DTYPES.index(dtype) | rank << 32


class Tensors:
    """The weights lie in the library's data. Each handle has its own copy of those in `changing`, and a generator."""

    def __init__(self, library: Library, stored: Mapping[str, Stored], changing: Iterable[str]) -> None:
        self._library, self._stored = library, stored
        self._words = {name: library.reserve(len(stored[name].data)) for name in sorted(changing)}
        self._offsets = {  # state that starts as zeros, such as a cache, takes no room in the file
            name: library.store(tensor.data)
            for name, tensor in stored.items()
            if name not in self._words or tensor.data.any()
        }
        self.generator = library.reserve(seeded_state(0).nbytes)

    def address(self, k: Routine, name: str) -> Pointer:
        return k.model + self._words[name] if name in self._words else k.data(self._offsets[name])

    def write_seed(self, name: str) -> None:
        """As `seeded_state`."""
        k = Routine(self._library, name, "ptr %model, i64 %seed", "void")
        k.return_if(k.is_null(k.model), "void")
        seed, state, blank = Int(k, "%seed"), k.model + self.generator, seeded_state(0).tobytes()
        k.libc("ptr", "memcpy", state, k.data(self._library.store(blank)), len(blank))
        k.put(state, seed)
        k.put(k.model + SEED, seed)
        word = [k.scalar(seed) & 0xFFFFFFFF]
        for number in k.loop(0, TWISTER_WORDS, 1, word):
            (state + TWISTER_START + number).store(word[0])
            word[0] = ((word[0] ^ word[0].shifted("lshr", 30)) * TWISTER_FACTOR + k.scalar(number + 1)) & 0xFFFFFFFF
        k.do("ret void")

    def restore(self, k: Routine, is_new: bool) -> None:
        """Put the changing tensors as the file has them. A handle that `is_new` has zeros already."""
        for name, word in self._words.items():
            size = len(self._stored[name].data)
            if name in self._offsets:
                k.libc("ptr", "memcpy", k.model + word, k.data(self._offsets[name]), size)
            elif not is_new:
                k.libc("ptr", "memset", k.model + word, 0, size)

    def write_reset(self, name: str, seed: str) -> None:
        k = Routine(self._library, name, result="void")
        k.return_if(k.is_null(k.model), "void")
        self.restore(k, is_new=False)
        k.call("void", seed, k.model, (k.model + SEED).load())
        k.do("ret void")

    def write_readers(self, reader: str, lister: str, names: Mapping[str, str]) -> None:
        """`names` gives the stored tensor for each name that users may ask for."""
        library, words, width = self._library, list[int](), len(_Row._fields)
        for name, key in names.items():
            dtype, shape, *_ = self._stored[key]
            changes, kind = key in self._words, kind_word(dtype, len(shape))
            start = 8 * self._words[key] if changes else self._offsets[key]
            words += _Row(library.store_text(name), changes, start, kind, library.store_words(shape))

        k = Routine(library, reader, "ptr %model, ptr %name, ptr %tensor", "i32")
        wanted, tensor = Pointer(k, "%name", DType.u8), Pointer(k, "%tensor", DType.i64)
        k.return_if(k.is_null(k.model), "i32 1")
        k.fail_if(k.is_null(wanted) | k.is_null(tensor), "the name or the tensor is NULL")
        for position in k.loop(0, len(words), width):
            first = k.table(words) + position
            row = {field: (first + number).load_index() for number, field in enumerate(_Row._fields)}
            with k.when(~k.nonzero(k.libc("i32", "strcmp", wanted, k.data(row["name"])))):
                base = k.choose(k.test(row["changes"], "ne", 0), k.address(k.model), k.address(k.data(0)))
                k.put(tensor + DATA, base + row["start"])
                k.put(tensor + KIND, row["kind"])
                k.put(tensor + SHAPE, k.data(row["shape"]))
                k.put(k.model + ERROR, 0)
                k.do("ret i32 0")
        k.fail_if(k.literal(True, DType.bool), "%s: the model has no such tensor; see %s", wanted, lister)
        k.succeed()

        k = Routine(library, lister, "i32 %number", "ptr")
        number = Int(k, k.emit("zext i32 %number to i64"))
        k.return_if(k.test(number, "uge", len(names)), "ptr null")
        k.do(f"ret {k.data((k.table(words) + number * width).load_index())}")
