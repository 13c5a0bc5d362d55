"""The arguments of a `call` node. Its attribute is the plain tuple."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Arguments(NamedTuple):
    """How a call passes its operands to its operator.

    An argument is a literal, a size, or a tuple that starts with a tag:

    - `("tensor", i)`, `("number", i)` and `("object", i)` are operand `i`, passed as that kind of thing.
    - `("list", ...)` holds more arguments, and `("dict", ...)` holds a list of a key and an argument for each entry.
    - `("torch", name)`, `("device", name)`, `("complex", real, imaginary)` and `("value", text)` are constants.

    The operands at `written` are changed: their new contents lead the results. `scalars` is the `repr` of what the
    operator gave besides tensors, which must come out the same at each run. A `seeded` call takes the state of its
    random generator as its last operand, and gives the new one last.
    """

    positional: tuple[Any, ...]
    named: tuple[tuple[str, Any], ...] = ()
    written: tuple[int, ...] = ()
    scalars: str = ""
    seeded: bool = False

    def tagged(self, tag: str) -> list[Any]:
        """What follows `tag` in each argument that has it: the position of an operand, or the text of a constant."""
        return list(_tagged([*self.positional, *(argument for _, argument in self.named)], tag))

    def revive(self, leaf: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The operator's `args` and `kwargs`. `leaf` gives the value of each argument but lists and complex numbers."""

        def value(argument: Any) -> Any:
            match argument:
                case ("list", *parts):
                    return [value(part) for part in parts]
                case ("complex", real, imaginary):
                    return complex(real, imaginary)
            return leaf(argument)

        return [*map(value, self.positional)], {name: value(argument) for name, argument in self.named}


def _tagged(arguments: Sequence[Any], tag: str) -> Iterator[Any]:
    for argument in arguments:
        match argument:
            case ("list" | "dict", *parts):
                yield from _tagged(parts, tag)
            case (found, content, *_) if found == tag:
                yield content
