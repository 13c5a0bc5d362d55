"""Symbolic sizes in generated code. Python's integers cannot overflow, so here every operation is checked."""

from collections.abc import Callable

from drypoint.backend.c_library.writer import Routine
from drypoint.codegen.llvm.builder import Index, Int, Reg
from drypoint.ir.dtypes import DType
from drypoint.ir.pointwise import floor_divide, remainder
from drypoint.ir.sizes import Atom, Size, Symbol


class Evaluator:
    """Gives the values of sizes, in code with no branch between its uses. `word_of` is a symbol's place in the handle.

    `is_wrong` says whether any of them has overflowed or divided by zero.
    """

    def __init__(self, k: Routine, word_of: Callable[[Symbol], int]) -> None:
        self._k, self._word_of, self.is_wrong = k, word_of, k.literal(False, DType.bool)
        self._known: dict[object, Index] = {}

    def __call__(self, size: Size) -> Index:
        if isinstance(size, int):
            return size
        if size not in self._known:
            total: Index = 0
            for atoms, coefficient in size.terms:
                term: Index = coefficient
                for atom in atoms:
                    term = self._atom(atom) if term == 1 else self._checked("smul", term, self._atom(atom))
                total = term if total == 0 else self._checked("sadd", total, term)
            self._known[size] = total
        return self._known[size]

    def _checked(self, operation: str, a: Index, b: Index) -> Int:
        k = self._k
        pair = k.call("{i64, i1}", f"llvm.{operation}.with.overflow.i64", a, b)
        self.is_wrong |= Reg(k, k.emit(f"extractvalue {{i64, i1}} {pair}, 1"), DType.bool)
        return Int(k, k.emit(f"extractvalue {{i64, i1}} {pair}, 0"))

    def _atom(self, atom: Atom) -> Index:
        if atom not in self._known:
            self._known[atom] = self._compute(atom)
        return self._known[atom]

    def _compute(self, atom: Atom) -> Index:
        k = self._k
        if isinstance(atom, Symbol):
            return (k.model + self._word_of(atom)).load_index()
        left, right = self(atom.left), self(atom.right)
        if atom.name in ("min", "max"):
            return k.min(left, right) if atom.name == "min" else k.max(left, right)
        self.is_wrong |= k.test(right, "eq", 0)
        return (floor_divide if atom.name == "//" else remainder)(k.scalar(left), k.scalar(right)).index


def is_outside(k: Routine, value: Index, symbol: Symbol) -> Reg:
    """Whether `value` is outside the symbol's range."""
    below = k.test(value, "slt", symbol.low)
    return below if symbol.high is None or symbol.high >= 1 << 63 else below | k.test(value, "sgt", symbol.high)
