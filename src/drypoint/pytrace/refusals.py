"""Why a call cannot be recorded, and what the user can do about it."""

from types import BuiltinFunctionType, CodeType, MethodDescriptorType, ModuleType
from typing import NamedTuple, cast

from drypoint._errors import Category

FIXES = {
    Category.ALIASING: "clone the tensor, so that it has memory of its own.",
    Category.AUTOGRAD: "detach the tensor, or compile the code that made it as well.",
    Category.CACHE: "call the cached function once before the compiled call, and keep its cache.",
    Category.CALLBACK: "call it from Python: a loop or a comprehension can be recorded.",
    Category.DEVICE: "keep the tensors of this call on the CPU.",
    Category.DISABLED: "nothing, if that is what you want; else remove the `disable`.",
    Category.FAKE_KERNEL: "give the operator a fake kernel that declares its results.",
    Category.HOOK: "add and remove hooks outside the compiled call, and keep them free of side effects.",
    Category.ITERATOR: "advance the iterator outside the compiled call, and pass its items in.",
    Category.LAYOUT: "convert the tensor to a dense one before the call.",
    Category.LAZY_MODULE: "call the module once before you compile it.",
    Category.LOCK: "take the lock around the compiled call, not inside it.",
    Category.MODE: "change it in a `with` block, or outside the compiled call.",
    Category.NATIVE_CALL: (
        "call it outside and pass the result in, or wrap it in drypoint.custom_op if it works on tensors."
    ),
    Category.NUMPY: "use torch's functions on the tensor, or convert arrays to tensors before the call.",
    Category.OPAQUE_REFERENCE: "use it only through operators made with drypoint.custom_op.",
    Category.RAISES: "if eager raises too, mend the program.",
    Category.RANDOM: "make the generator once, before the call.",
    Category.RAW_MEMORY: ("use operators on the tensor, or wrap the code that needs its memory in drypoint.custom_op."),
    Category.RESIZE: "make a new tensor in place of changing the sizes of this one.",
    Category.SHARED_STATE: "pass it to the operator as an argument, or keep it in a reference object.",
    Category.TENSOR_SUBCLASS: "give it __tensor_flatten__ and __tensor_unflatten__, or pass a plain tensor.",
    Category.THREADS: "change it outside the compiled call, or give each thread its own.",
    Category.TOO_LONG: "compile the body of the loop, not the loop.",
    Category.UNSUPPORTED: "move it out of the compiled call.",
}


class Unsupported(Exception):
    """The call did something that cannot be replayed."""

    def __init__(self, cause: str, category: Category = Category.UNSUPPORTED) -> None:
        super().__init__(cause)
        self.category = category


class SourceLine(NamedTuple):
    """A place in the program. Without a `file`, it is not known."""

    file: str = ""
    line: int = 0


class Refusal(NamedTuple):
    """Why a call cannot be replayed, where, and the code of the frames that were running."""

    cause: str
    place: SourceLine = SourceLine()
    category: Category = Category.UNSUPPORTED
    stack: tuple[CodeType, ...] = ()
    special_fix: str = ""  # where that of the category would not help

    @property
    def fix(self) -> str:
        return self.special_fix or FIXES[self.category]

    @property
    def site(self) -> tuple[str, SourceLine]:
        """What two refusals share if they are the same graph break."""
        return self.cause, self.place


def category_of(culprit: object, otherwise: Category = Category.UNSUPPORTED) -> Category:
    """The category of a refusal that is due to this exception, class or C callable."""
    if issubclass(type(culprit), Unsupported):
        return cast(Unsupported, culprit).category
    if type(culprit) in (BuiltinFunctionType, MethodDescriptorType):
        culprit = getattr(culprit, "__objclass__", None) or getattr(culprit, "__self__", None)
    if type(culprit) is ModuleType:
        module = culprit.__name__
    else:
        module = (culprit if issubclass(type(culprit), type) else type(culprit)).__module__
    return Category.NUMPY if str(module).partition(".")[0] == "numpy" else otherwise
