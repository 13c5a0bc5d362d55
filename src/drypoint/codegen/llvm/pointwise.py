"""Code for each primitive pointwise op and cast, on scalars and vectors alike. No fast-math flag is used."""

import operator
from collections.abc import Callable, Sequence

from drypoint.codegen.llvm import approximations, halves
from drypoint.codegen.llvm.builder import Function, Module, Reg, suffix_of, type_of
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.pointwise import Pointwise

# The instruction for a float, a signed integer, an unsigned one and a bool.
_INSTRUCTIONS = {
    pw.add: ("fadd", "add", "add", "or"),
    pw.sub: ("fsub", "sub", "sub", ""),
    pw.mul: ("fmul", "mul", "mul", "and"),
    pw.div: ("fdiv", "", "", ""),
    pw.eq: ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    pw.ne: ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
    pw.lt: ("fcmp olt", "icmp slt", "icmp ult", "icmp ult"),
    pw.le: ("fcmp ole", "icmp sle", "icmp ule", "icmp ule"),
    pw.bit_and: ("", "and", "and", "and"),
    pw.bit_or: ("", "or", "or", "or"),
    pw.bit_xor: ("", "xor", "xor", "xor"),
}
_ROUNDINGS = {pw.floor: "floor", pw.ceil: "ceil", pw.trunc: "trunc", pw.round_even: "nearbyint"}
_INTRINSICS = {**_ROUNDINGS, pw.sqrt: "sqrt", pw.copysign: "copysign", pw.fma: "fmuladd", pw.absolute: "fabs"}


def emit_pointwise(op: Pointwise, operands: Sequence[Reg]) -> Reg:
    if op.formula and op not in approximations.FUNCTIONS.get(operands[0].dtype, ()):
        return op.formula(*operands)
    width = max(x.width for x in operands)
    operands = [x.widen(width) for x in operands]
    x = operands[-1]
    if op in _INSTRUCTIONS:
        instruction = _INSTRUCTIONS[op]["fiub".index(x.dtype.kind)]
        return x.derive(f"{instruction} {operands[0]}, {x.text}", DType.bool if op.predicate else x.dtype)
    if x.dtype.kind != "f" and op in _INTEGER:
        return _INTEGER[op](*operands)
    if op in _INTRINSICS:
        return _call(f"llvm.{_INTRINSICS[op]}.{suffix_of(x.dtype, width)}", *operands)
    if op in _ANY:
        return _ANY[op](*operands)
    return _transcendental(op, operands)


def _transcendental(op: Pointwise, operands: Sequence[Reg]) -> Reg:
    x, k = operands[0], operands[0].k

    def from_library() -> Reg:
        return _call(k.module.helper(_each_lane, op, x.dtype, x.width), *operands)

    found = (
        approximations.FUNCTIONS[x.dtype][op](*operands) if op in approximations.FUNCTIONS[x.dtype] else from_library()
    )
    if isinstance(found, Reg):
        return found
    result, valid = [found.value], found.valid
    if x.width > 1:
        valid = Reg(k, k.call("i1", f"llvm.vector.reduce.and.v{x.width}i1", valid), DType.bool)
    with k.when(~valid, result):
        result[0] = pw.where(found.valid, found.value, from_library())
    return result[0]


def _call(name: str, *operands: Reg) -> Reg:
    x = operands[0]
    return Reg(x.k, x.k.call(x.type, name, *operands), x.dtype, x.width)


def _each_lane(module: Module, name: str, op: Pointwise, dtype: DType, width: int) -> None:
    """Apply the C library's function to each lane."""
    element, vector = type_of(dtype), type_of(dtype, width)
    function = op.name + "f" * (dtype is DType.f32)
    module.declarations[f"declare {element} @{function}({', '.join([element] * op.arity)}) nobuiltin"] = None
    k = Function(module, name, ", ".join(f"{vector} %x{i}" for i in range(op.arity)), f"internal {vector}")
    operands = [Reg(k, f"%x{i}", dtype, width) for i in range(op.arity)]
    if width == 1:
        k.do(f"ret {_call(function, *operands)}")
        return
    result = operands[:1]
    for lane in k.loop(0, width, 1, result):
        value = _call(function, *(x.derive(f"extractelement {x}, i64 {lane}", width=1) for x in operands))
        result[0] = result[0].derive(f"insertelement {result[0]}, {value}, i64 {lane}")
    k.do(f"ret {result[0]}")


def _divide(instruction: str, a: Reg, b: Reg) -> Reg:
    """The processor traps on a divisor of 0, and on the lowest integer over -1: divide by 1 there."""
    if a.dtype.kind == "u":
        return a.derive(f"u{instruction} {a}, {pw.maximum(b, 1).text}")
    flips = pw.eq(b, -1)
    result = a.derive(f"s{instruction} {a}, {pw.where(flips | pw.eq(b, 0), 1, b).text}")
    return pw.where(flips, -result, result)


def _shift(instruction: str, a: Reg, count: Reg) -> Reg:
    last = 8 * a.dtype.itemsize - 1
    valid = (count >= 0) & (count <= last)
    result = a.derive(f"{instruction} {a}, {pw.where(valid, count, last).text}")
    return result if instruction == "ashr" else pw.where(valid, result, 0)


def _extreme(wins: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    """Only the first needs a test for NaN. A constant goes there, so that a clamp is one instruction."""
    a, b = (b, a) if b.is_constant else (a, b)
    return pw.where(pw.isnan(a), a, pw.where(wins(a, b), a, b))


_INTEGER: dict[Pointwise, Callable[..., Reg]] = {
    **dict.fromkeys(_ROUNDINGS, lambda x: x),
    pw.neg: lambda x: 0 - x,
    pw.absolute: lambda x: pw.where(x < 0, -x, x),
    pw.bit_not: lambda x: x ^ -1,
    pw.maximum: lambda a, b: pw.where(b < a, a, b),
    pw.minimum: lambda a, b: pw.where(a < b, a, b),
    pw.quotient: lambda a, b: _divide("div", a, b),
    pw.fmod: lambda a, b: _divide("rem", a, b),
    pw.shift_left: lambda a, b: _shift("shl", a, b),
    pw.shift_right: lambda a, b: _shift("lshr" if a.dtype.kind == "u" else "ashr", a, b),
}
_ANY: dict[Pointwise, Callable[..., Reg]] = {
    pw.where: lambda condition, a, b: a.derive(f"select {condition}, {a}, {b}"),
    pw.neg: lambda x: x.derive(f"fneg {x}"),
    pw.maximum: lambda a, b: _extreme(operator.gt, a, b),
    pw.minimum: lambda a, b: _extreme(operator.lt, a, b),
}


def emit_cast(x: Reg, dtype: DType) -> Reg:
    wider = dtype.itemsize > x.dtype.itemsize
    if x.dtype is dtype:
        return x
    if x.dtype in HALVES:
        return halves.widen(x)
    if dtype in HALVES:
        return halves.narrow(x, dtype)
    if dtype is DType.bool:
        return pw.ne(x, 0)
    if dtype.kind == "f":
        floats = "fpext" if wider else "fptrunc"
        return x.convert({"f": floats, "i": "sitofp"}.get(x.dtype.kind, "uitofp"), dtype)
    if x.dtype.kind == "f":
        # As torch does on x86: by way of a wide integer, whose lowest value stands for whatever does not fit.
        wide = DType.i64 if dtype in (DType.i64, DType.u8) else DType.i32
        lowest = wide.limits[0]
        return emit_cast(pw.where(pw.absolute(x) < -lowest, x.convert("fptosi", wide), lowest), dtype)
    if wider or x.dtype is DType.bool:
        return x.convert("sext" if x.dtype.kind == "i" else "zext", dtype)
    return x.convert("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", dtype)
