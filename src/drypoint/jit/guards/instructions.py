"""The native entry: a CPython function that checks guards, allocates outputs and runs the driver, all from one table.

The code, in `interpreter_code`, is the same for every recording, so its thousands of guards cost no time in LLVM.
It calls only CPython's public API and a few functions of torch's.

The table is a header and then instructions. An instruction is the word `op | count << 8 | owner << 32`, and `count`
operands. An operand is the address of an object that the table keeps alive, or `8 * register + 1`. The first
registers hold the function's arguments. Each op that gives a value fills the next one, which owns its object.

If a test fails, or an op raises an `Exception`, the function returns the instruction's owner as an int. The exception
of an instruction whose owner is `NOBODY` is left to the caller.
"""

import array
import enum
from collections.abc import Collection

ENTRY, NOBODY, MAX_RANK = "enter", -1, 64
TORCH = "aoti_torch_"  # the prefix of the functions in torch's stable C interface
WRAP, REQUIRES_GRAD = "wrap_tensor", "tensor_requires_grad"  # two more, which that interface lacks

# The header. A plain tensor has one of two classes and one of two sets of dispatch keys: it is strided, on the CPU,
# and nothing intercepts it. The offsets are in bytes: of an object's class, of a tensor's handle, of its keys.
# `DTYPES` is a tuple of torch's dtypes, each at its number.
# `VERSIONED` is `dict` if each state of each dict has its own tag, at `VERSION_OFFSET`. Where not, it is null.
ROOTS, REGISTERS, EXCEPTION, INT, TYPE_OFFSET, HANDLE_OFFSET, KEYS_OFFSET, DTYPES, VERSIONED, VERSION_OFFSET = range(10)
BOOLS, CLASSES, KEYS = 10, 12, 14  # pairs
# Between two calls, a model's weights push all its objects out of the caches. So a large table has a `TRAIL`: for each
# register, the object that it last held and the C++ tensor that was read next, to fetch `AHEAD` registers early.
TRAIL, HEADER = 16, 17
FEW_REGISTERS, AHEAD = 512, 24
# What `RUN` is given, as bytes: the driver, its three arguments, and the most threads that the frame has room for.
DRIVER, FRAME, FIRST, LAST, CAPACITY = range(5)


class Opcode(enum.IntEnum):
    """The first operand of an op on a tensor is a function, which gets the others unless the tensor is plain."""

    # These give a value.
    ITEM = enum.auto()  # a[b]
    VALUE = enum.auto()  # a[b], where b is a constant string; c and d are the op's memory
    NAMESPACE = enum.auto()  # the dict that holds a's own attributes
    ATTRIBUTE = enum.auto()  # getattr(a, b)
    CALL = enum.auto()  # a(b, ...)
    TUPLE = enum.auto()  # (a, ...)
    ADDRESS = enum.auto()  # b.data_ptr()
    RANK = enum.auto()  # b.dim()
    SIZE = enum.auto()  # b.shape[c]
    STRIDE = enum.auto()  # b.stride(c)
    EMPTY = enum.auto()  # a tensor of shape a and strides b, with the dtype and the device that c and d number
    RUN = enum.auto()  # the status of a run of the frame a, on b threads and the addresses c, ...; signals may end it
    # These are tests.
    HOLDS = enum.auto()  # a(b, ...)
    GIVES = enum.auto()  # b(c, ...) is a
    SAME = enum.auto()  # b is c or a(b, c)
    IS = enum.auto()  # a is b
    TYPE_IS = enum.auto()  # type(a) is b
    EQUAL = enum.auto()  # a == b
    ABSENT = enum.auto()  # b not in a
    LACKS = enum.auto()  # b not in a, where b is a constant string; c is the op's memory
    CODE_IS = enum.auto()  # a.__code__ is b
    GLOBALS_ARE = enum.auto()  # a.__globals__ is b
    TRUTHY = enum.auto()  # a
    FALSY = enum.auto()  # not a
    LENGTH_IS = enum.auto()  # len(a) == b
    APART = enum.auto()  # no written range, of the extents c from the addresses b, overlaps another; a: see `sorter`
    DISTINCT = enum.auto()  # no object is twice in the tuple b; a: see `sorter`
    COUNT = enum.auto()  # passes; takes 1 from the word in the bytearray a, and calls b() if that leaves nothing
    PLAIN = enum.auto()  # c is d, where d is what every plain b answers
    DTYPE_IS = enum.auto()  # b.dtype is c
    CONTIGUOUS = enum.auto()  # b.is_contiguous()
    GRAD_IS = enum.auto()  # b.requires_grad is c
    SHAPE_IS = enum.auto()  # b.shape == c
    STRIDES_ARE = enum.auto()  # b.stride() == c
    # These end the call.
    UNLESS_ZERO = enum.auto()  # if a: return -a
    RETURN = enum.auto()  # return a

    @property
    def gives_value(self) -> bool:
        return self <= Opcode.RUN


def sorter(count: int, written: Collection[int] = ()) -> bytearray:
    """Where `count` addresses are sorted. It keeps their order, which hardly changes from one call to the next."""
    flags = [number in written for number in range(count)]
    return bytearray(array.array("q", [count, *range(count), *flags, *[0] * count]))
