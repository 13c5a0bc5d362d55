"""Check a C caller's tensors as `InputChecker` does a Python caller's, and find the values of the symbols."""

from collections.abc import Callable
from typing import NamedTuple

from drypoint.backend.c_library.arithmetic import Evaluator, is_outside
from drypoint.backend.c_library.writer import DATA, DTYPES, KIND, SHAPE, TENSOR_WORDS, Routine
from drypoint.codegen.llvm.builder import Index, Int, Pointer, Reg
from drypoint.ir import sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, TensorType
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.signature import ConstantArgument, Interface
from drypoint.runtime.ports import input_ports

_RELATIONS = {"==": "eq", "!=": "ne", ">=": "sge"}


class Parameter(NamedTuple):
    """One of the tensors that a C caller gives. `port` is its position among the graph's inputs; an int has none."""

    name: str
    type: TensorType
    port: int | None
    mutated: bool


def parameters_of(graph: Graph, interface: Interface) -> list[Parameter]:
    """Arguments that were fixed at export are left out. An int that varies is an int64 tensor with no axes."""
    positions, found = {port.value.name: number for number, port in enumerate(graph.inputs)}, []
    for told, spec in zip(input_ports(graph, interface), interface.user_inputs):
        if spec.arg.in_graph:
            number = positions[spec.arg.name]
            found.append(Parameter(told.name, graph.inputs[number].value.type, number, told.mutated))
        elif not isinstance(spec.arg, ConstantArgument):
            found.append(Parameter(told.name, TensorType(DType.i64, ()), None, False))
    return found


def check_arguments(
    k: Routine, inputs: Pointer, graph: Graph, interface: Interface, word_of: Callable[[sizes.Symbol], int]
) -> list[Int]:
    """Fail unless `inputs` suit the program, and store its symbols in the handle. Gives each tensor's address."""
    parameters, addresses, found = parameters_of(graph, interface), [], list[Index]()
    for number, parameter in enumerate(parameters):
        tensor = inputs + TENSOR_WORDS * number
        shape = _check_tensor(k, tensor, parameter)
        addresses.append((tensor + DATA).load_index())
        found += shape if parameter.port is not None else [(tensor + DATA).load_pointer(DType.i64).load_index()]
    value = _check_sizes(k, InputChecker(graph, interface), interface, found, word_of)
    lengths = [value(sizes.product(each.type.shape) * each.type.dtype.itemsize) for each in parameters]
    k.fail_if(value.is_wrong, "the inputs are larger than any memory")
    for number, parameter in enumerate(parameters):
        start, end = addresses[number], addresses[number] + lengths[number]
        for other in [other for other in range(len(parameters)) if parameter.mutated and other != number]:
            overlap = k.test(k.max(start, addresses[other]), "slt", k.min(end, addresses[other] + lengths[other]))
            problem = "%s: the program changes it in place, so it may not share memory with %s"
            k.fail_if(overlap, problem, parameter.name, parameters[other].name)
    return addresses


def _check_tensor(k: Routine, tensor: Pointer, parameter: Parameter) -> list[Index]:
    """Gives its shape."""
    name, (expected, expected_shape) = parameter.name, parameter.type
    dtype, rank = (((tensor + KIND).to(DType.i32) + half).load().convert("sext", DType.i64).index for half in range(2))
    names = k.table(
        [*(k.library.store_text(each.long_name) for each in DTYPES), k.library.store_text("an unknown one")]
    )
    given = k.data((names + k.choose(k.test(dtype, "ult", len(DTYPES)), dtype, len(DTYPES))).load_index())
    problem = "%s: expected dtype %s, but got %s"
    k.fail_if(k.test(dtype, "ne", DTYPES.index(expected)), problem, name, expected.long_name, given)
    wanted = f"rank {len(expected_shape)} (shape {list(expected_shape)})"
    k.fail_if(k.test(rank, "ne", len(expected_shape)), "%s: expected %s, but got rank %lld", name, wanted, rank)
    pointer, address = (tensor + SHAPE).load_pointer(DType.i64), (tensor + DATA).load_index()
    if expected_shape:
        k.fail_if(k.is_null(pointer), "%s: its shape is NULL", name)
    shape: list[Index] = [(pointer + axis).load_index() for axis in range(len(expected_shape))]
    is_missing = k.test(address, "eq", 0)
    for axis, size in enumerate(shape):
        k.fail_if(k.test(size, "slt", 0), "%s.shape[%lld]: expected a size, but got %lld", name, axis, size)
        is_missing &= k.test(size, "ne", 0)
    k.fail_if(is_missing, "%s: its data is NULL", name)
    alignment = expected.itemsize // 2 if expected in (DType.c64, DType.c128) else expected.itemsize
    k.fail_if(k.test(address % alignment, "ne", 0), "%s: its data is not aligned to %lld bytes", name, alignment)
    return shape


def _check_sizes(
    k: Routine, checker: InputChecker, interface: Interface, found: list[Index], word_of: Callable[[sizes.Symbol], int]
) -> Evaluator:
    """`found` has the caller's number for each of the checker's sizes."""
    for symbol, (number, scale, shift) in checker.sources.items():
        (path, size), shifted = checker.sizes[number], k.emit(f"sub i64 {found[number]}, {shift}")
        solved = Int(k, k.emit(f"sdiv i64 {shifted}, {scale}") if scale != -1 else k.emit(f"sub i64 0, {shifted}"))
        limits = f"{size} with {symbol.low} <= {symbol}" + (f" <= {symbol.high}" if symbol.high is not None else "")
        is_wrong = is_outside(k, solved, symbol) | k.test(solved * scale, "ne", Int(k, shifted))
        k.fail_if(is_wrong, "%s: expected %s, but got %lld", path, limits, found[number])
        k.put(k.model + word_of(symbol), solved)
    value = Evaluator(k, word_of)

    def require(holds: Reg, pattern: str, before: list[str | Index], size: sizes.Size, after: list[Index]) -> None:
        """The `{}` in `pattern` tells where each symbol of `size` got its value."""
        symbols, values = list(dict.fromkeys(sizes.symbols(size))), list[str | Index]()
        for symbol in symbols:
            values += [symbol.name, value(sizes.of(symbol)), checker.sizes[checker.sources[symbol][0]][0]]
        because = ", ".join(["%s = %lld from %s"] * len(symbols))
        k.fail_if(~holds | value.is_wrong, pattern.format(because), *before, *values, *after)

    for (path, size), given in zip(checker.sizes, found):
        holds = k.test(expected := value(size), "eq", given)
        if isinstance(size, int):
            k.fail_if(~holds, "%s: expected %lld, but got %lld", path, size, given)
        else:
            require(holds, "%s: expected %lld (%s, with {}), but got %lld", [path, expected, str(size)], size, [given])
    for rule in interface.constraints:
        holds = k.test(value(rule.size), _RELATIONS[rule.relation], 0)
        require(holds, "expected sizes with %s, as %s needs, but got {}", [str(rule), rule.place], rule.size, [])
    return value
