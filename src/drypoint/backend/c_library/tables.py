"""The driver's tables of steps, in a handle."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from drypoint.backend.c_library.writer import Library, Routine
from drypoint.codegen.llvm.builder import Index, Int, Pointer
from drypoint.ir import plan as words
from drypoint.ir.dtypes import DType
from drypoint.runtime.format.code import Code
from drypoint.runtime.native.frames import Layout, SizeGroup

_FIRST_KERNEL = words.JUMP + 1  # in a stored table, this plus a kernel's number stands for its address


class Table(NamedTuple):
    """The driver's table for a sequence of steps, at that `word` of a handle."""

    layout: Layout
    word: int
    driver: str

    def fill(self, k: Routine, stage: SizeGroup, values: Sequence[Index], held: Pointer) -> None:
        """Put the `values` of a stage's sizes in their cells. `held` is room for them."""
        for number in sorted(set(stage.cell_sizes)):
            k.put(held + number, values[number])
        cells, numbers = k.table(stage.cells), k.table(stage.cell_sizes)
        for position in k.loop(0, len(stage.cells)):
            cell, source = (cells + position).load_index(), (numbers + position).load_index()
            k.put(k.model + self.word + cell, (held + source).load_index())

    def run(self, k: Routine, frame: int, start: Index) -> Int:
        """Call the driver from the step at the address `start`, and give its status."""
        first, end = k.emit(f"inttoptr i64 {start} to ptr"), k.model + (self.word + len(self.layout.table))
        return Int(k, k.call("i64", self.driver, k.model + frame, f"ptr {first}", end))


class Kernels:
    """The kernels and the driver of one object, whose symbols are under `prefix`."""

    def __init__(self, library: Library, prefix: str, code: Code) -> None:
        self._launches = list(enumerate(code.image.launches, _FIRST_KERNEL))
        self._driver, self._kernels = prefix + words.DRIVER, f"@{prefix}kernels"
        names = [prefix + words.kernel_name(number) for number in range(len(self._launches))]
        for name in names:
            library.declare(f"declare hidden void @{name}(ptr, ptr, ptr, i64, i64)")
        library.declare(f"declare hidden i64 @{self._driver}(ptr, ptr, ptr)")
        listed = ", ".join(f"ptr @{name}" for name in names)
        library.declare(f"{self._kernels} = internal constant [{len(names)} x ptr] [{listed}]")

    def load(
        self, k: Routine, steps: Sequence[object], regions: Mapping[int, words.Region], late: dict[str, int]
    ) -> Table:
        """Copy the table of `steps` into the handle, with its kernels' addresses."""
        layout = Layout(steps, regions, self._launches, late)
        word = k.library.reserve(layout.table.nbytes)
        k.libc("ptr", "memcpy", k.model + word, k.table(layout.table), layout.table.nbytes)
        native = [start + words.FUNCTION for start, step in zip(layout.starts, steps) if type(step) is words.Step]
        for position in k.loop(0, len(native)):
            cell = k.model + word + (k.table(native) + position).load_index()
            k.put(cell, (Pointer(k, self._kernels, DType.i64) + (cell.load_index() - _FIRST_KERNEL)).load_index())
        return Table(layout, word, self._driver)
