"""Lists that a loop has filled. One object in such a list stands for all that the loop appended."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch

from drypoint.capture.loops.lessons import Lesson, Lessons
from drypoint.capture.loops.sharing import may_share
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import TensorState, TracedTensor
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host.batches import Batch, unbatched
from drypoint.host.nested import flatten
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most, is_equal
from drypoint.pytrace import kinds
from drypoint.pytrace.replay import CannotRebuild, Replay
from drypoint.pytrace.sources import Source

# Of an item: `torch.Tensor`, `int` or `float`; or a class of tuples, the `Keys` of a dict or the `Batch` of a
# wrapper, and then the forms of its parts.
Form = Any
_ITERATE = tuple.__iter__
_DTYPES = {int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Keys:
    names: tuple[str, ...]


def columns_of(t: TensorTracer, item: Any) -> tuple[Form, list[Any]] | None:
    """The form of an item, and the tensors and numbers in it. None if it holds anything else."""
    if batched := unbatched(item):
        inner = columns_of(t, batched[1])
        return inner and ((batched[0], inner[0]), inner[1])
    cls: Any = t.class_of(item)
    if issubclass(cls, torch.Tensor) or cls in _DTYPES:
        return cls if cls in _DTYPES else torch.Tensor, [item]
    if cls is dict and id(item) not in t.known and all(type(key) is str for key in item):
        cls, parts = Keys((*item,)), [columns_of(t, part) for part in item.values()]
    else:
        parts = [columns_of(t, part) for part in tuple.__iter__(item)] if issubclass(cls, tuple) else [None]
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return None
    return (cls, *(form for form, _ in found)), [leaf for _, leaves in found for leaf in leaves]


def item_of(form: Form, column: Callable[[type], Any]) -> Any:
    """The reverse of `columns_of`. `column` gives the next tensor or number, of that class."""
    if type(form) is not tuple:
        return column(form)
    cls, parts = form[0], [item_of(part, column) for part in form[1:]]
    if type(cls) is Batch:
        return cls.around(*parts)
    if type(cls) is Keys:
        return dict(zip(cls.names, parts))
    return tuple.__new__(cls, parts) if kinds.is_mutable_class(cls) else cls(parts)


def dicts_in(item: Any) -> Iterator[dict[str, Any]]:
    """Of an item that has a form."""
    if type(item) is dict:
        yield item
    for part in item.values() if type(item) is dict else tuple.__iter__(item) if issubclass(type(item), tuple) else ():
        yield from dicts_in(part)


def table_of(rows: Any) -> tuple[Form, Any]:
    """The form of the rows of a tensor, and the table of those: inside any wrappers, and with the rows first."""
    if not (batched := unbatched(rows)):
        return torch.Tensor, rows
    (level, axis), inner = batched
    form, table = table_of(inner if axis else inner.transpose(0, 1))
    return (Batch(level, max(axis - 1, 0)), form), table


def _rows_of(form: Form, table: Any) -> Any:
    """The reverse of `table_of`. None if the items are no tensors."""
    if type(form) is not tuple or type(form[0]) is not Batch:
        return table if form is torch.Tensor else None
    return Batch(form[0].level, form[0].axis + 1).around(_rows_of(form[1], table))


def _width(form: Form) -> int:
    return sum(map(_width, form[1:])) if type(form) is tuple else 1


class Taken(NamedTuple):
    """A `tensor` that the program has got as the item at `position` of a `stretch` of views, and its `state` then."""

    stretch: Stretch
    position: Size
    tensor: TracedTensor
    state: TensorState

    @property
    def is_unchanged(self) -> bool:
        """Whether it is still nothing but that row. Its elements may have been written to."""
        row = self.tensor
        return row.state is self.state and not (vars(row) or row.requires_grad) and row.grad is None


@dataclass(eq=False)
class Stretch(kinds.Run):
    """`length` items of one `form`. Each of `tables` has one of their parts, along its first axis.

    The rows of tables that are `views` are the items themselves, and else they are copies. Integers that grow by
    equal steps have a `formula`: the first, and the step. Tensors are `apart` if in eager no two of them
    share memory. A stretch `is_unbound` if its items are just what `unbind` gives of its table. `taken` has the views
    that the program has got of it, or of a slice of it.
    """

    length: Size
    form: Form = None
    tables: Sequence[TracedTensor] = ()
    views: bool = False
    formula: tuple[Size, Size] | None = None
    apart: bool = False
    is_unbound: bool = False
    taken: list[Taken] = field(default_factory=list)

    def columns(self) -> list[Stretch]:
        """The parts of its items, which are tuples."""
        ends = [0, *itertools.accumulate(map(_width, self.form[1:]))]
        spans = zip(self.form[1:], ends, ends[1:])
        return [Stretch(self.length, form, self.tables[start:end], self.views) for form, start, end in spans]

    def source(self, replay: Replay) -> Source:
        """How a replay gets its items. Their gradient histories would not depend on each other as they do in eager."""
        if self.is_unbound and not self.tables[0].requires_grad and all(row.is_unchanged for row in self.taken):
            for row in self.taken:  # in eager it is the very object that the list holds
                replay.bar(row.tensor, "letting out a row of a tensor beside the list of all its rows")
            return Source("{0}.unbind()", replay.build(self.tables[0]))
        has_tensors = torch.Tensor in flatten(self.form)
        if not self.tables or (has_tensors and not self.apart) or any(x.requires_grad for x in self.tables):
            raise CannotRebuild("letting out a loop's list of tensors that need gradients or may share memory")
        return Source("{0}({1})", functools.partial(_items, self.form), replay.build(tuple(self.tables)))


def _items(form: Form, tables: Sequence[torch.Tensor]) -> list[Any]:
    """The real items, each with memory of its own."""
    given = iter(tables)
    columns: list[Iterator[Any]] = []
    item_of(form, lambda cls: columns.append(_rows(cls, next(given))))
    turn = itertools.cycle(columns)
    return [item_of(form, lambda _: next(next(turn))) for _ in range(len(tables[0]))]


def _rows(cls: type, table: torch.Tensor) -> Iterator[Any]:
    return map(torch.Tensor.clone, table.unbind()) if cls is torch.Tensor else iter(table.tolist())


@dataclass
class Transposed(kinds.Transient):
    """The one argument that `zip` gets in the place of all the tuples in a list."""

    columns: list[tuple[Any, ...]]


class Stretched:
    """Answers for a list or a tuple of the call's own that has a `Stretch` among its items."""

    def __init__(self, lessons: Lessons, lesson: Lesson, items: Any) -> None:
        self.t, self.lessons, self.lesson, self.items = lessons.t, lessons, lesson, items
        self._whole: tuple[list[Any], Stretch] | None = None
        self.t.partial[id(items)] = self

    def opened(self) -> NoReturn:
        self.lessons.give_up(self.lesson, "a use of its list other than to stack, join, sum, index or loop over it")

    def size(self) -> Size:
        return sum(item.length if type(item) is Stretch else 1 for item in self.items)

    def length(self) -> Any:
        return self.t.unwatched(lambda: self.t.numbers.of_size(self.size()))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("extend", "__iadd__", "__add__", "__radd__") and type(args[0]) is type(self.items):
            args = (args[0] if id(args[0]) in self.t.partial else self.t.open(args[0]),)
        elif name in ("extend", "__iadd__"):
            args = ([*self.t.iterable(args[0])],)
        return self.t.unwatched(self._call, name, *args, **kwargs)

    def _call(self, name: str, *args: Any) -> Any:
        items = self.items
        if name in ("append", "extend", "__iadd__") or (name == "insert" and type(args[0]) is int and args[0] == 0):
            return getattr(items, name)(*args)
        if name in ("__add__", "__radd__") and type(args[0]) is type(items):
            return self.like([*items, *args[0]] if name == "__add__" else [*args[0], *items])
        if name == "copy":
            return self.like(items)
        if name == "reverse":
            return items.__setitem__(slice(None), self.backward())
        if name == "__getitem__" and type(args[0]) is slice:
            return self._sliced(args[0])
        if name == "__getitem__" and self.t.class_of(args[0]) is int:
            return self.item(self.t.numbers.as_size(args[0]))
        self.opened()

    def like(self, items: Sequence[Any], cls: type | None = None) -> Any:
        """A new container of these items."""
        return type(self)(self.lessons, self.lesson, (cls or type(self.items))([*items])).items

    def transposed(self) -> Transposed:
        rows: list[Sequence[Any]] = []
        for item in self.items:
            is_stretch = type(item) is Stretch
            form = item.form if is_stretch else (columns_of(self.t, item) or self.opened())[0]
            if (
                type(form) is not tuple
                or type(form[0]) in (Keys, Batch)
                or self.t.lookup(form[0], "__iter__") is not _ITERATE
            ):
                self.opened()
            rows.append(item.columns() if is_stretch else [*item])
        if len({*map(len, rows)}) > 1:
            self.opened()
        return Transposed([self.like(column, tuple) for column in zip(*rows)] if is_at_most(1, self.size()) else [])

    def backward(self) -> list[Any]:
        return [self._changed(x, lambda table: table.flip(0)) if type(x) is Stretch else x for x in self.items[::-1]]

    def _changed(self, stretch: Stretch, change: Callable[[Any], Any]) -> Stretch:
        with torch.enable_grad():
            tables = [change(self.t.lifted(table)) for table in stretch.tables]
        for old, new in zip(stretch.tables, tables):
            if new.state.storage is not old.state.storage:
                self._share(new, old)
        views = stretch.views and tables[0].state.storage is stretch.tables[0].state.storage
        stretch.is_unbound &= views  # what is done to the copy of a row would be lost
        length = tables[0].state.view.shape[0]
        return replace(stretch, length=length, tables=tables, views=views, formula=None, apart=False, is_unbound=False)

    def note_key(self, key: slice | Size) -> None:
        """The items at `key` are taken, so that others may get no gradient."""
        if any(type(x) is Stretch and not x.views for x in self.items):
            self.lessons.keys.append(key)

    def _sliced(self, key: slice) -> Any:
        if key.start is key.stop is None and type(key.step) is int and key.step == -1:
            return self.like(self.backward())
        if key.step is not None:
            self.opened()
        self.note_key(key)
        return self.like(
            self.items if key.start is key.stop is None else [self._changed(self.whole(), lambda x: x[key])]
        )

    def item(self, index: Size) -> Any:
        if isinstance(index, int):
            near = self.items[: index + 1] if index >= 0 else self.items[index:]
            if not any(type(x) is Stretch for x in near):
                return self.items[index]
        self.note_key(index)
        last = self.items[-1]
        if index == -1 and is_at_most(1, last.length):
            return self.row(last, last.length - 1)
        whole = self.whole()
        return self.row(whole, index if is_at_most(0, index) else whole.length + index)

    def row(self, stretch: Stretch, index: Size) -> Any:
        if stretch.formula:
            return self.t.numbers.of_size(stretch.formula[0] + stretch.formula[1] * index)
        tables = iter(stretch.tables)

        def column(cls: type) -> Any:
            table = self.t.lifted(next(tables))
            row = table.select(0, self.t.numbers.of_size(index))
            if cls is not torch.Tensor:
                return self.t.number_in(row)
            if not stretch.views:
                return self._share(row.clone(), table)
            stretch.taken.append(Taken(stretch, index, row, row.state))
            return row

        with torch.enable_grad():
            item = item_of(stretch.form, column)
        if stretch.form not in _DTYPES:
            self.lessons.picked[id(item)] = item, stretch.tables[0].state.storage.origin
        for copy in dicts_in(item):
            self.t.final_checks[id(copy)] = functools.partial(self._require_unchanged, copy, [*copy.items()])
        return item

    def _require_unchanged(self, copy: dict[str, Any], then: list[tuple[str, Any]]) -> None:
        """Each read of a dict in a stretch makes a new one, so a change to it would be lost."""
        if len(copy) != len(then) or any(copy.get(key) is not value for key, value in then):
            self.lessons.give_up(self.lesson, "changing a dict that it has put in a list")

    @staticmethod
    def _share(copy: TracedTensor, source: TracedTensor) -> TracedTensor:
        ours, theirs = copy.state.storage, source.state.storage
        ours.stays_inside = theirs.stays_inside
        may_share(ours, theirs)
        return copy

    def runs(self) -> Iterator[Stretch]:
        """Its items as stretches."""
        for is_stretch, group in itertools.groupby(self.items, lambda item: type(item) is Stretch):
            if is_stretch:
                for stretch in group:
                    stretch.is_unbound = False  # what is done to the copy of a row would be lost
                    yield stretch
                continue
            rows = [columns_of(self.t, item) or self.opened() for item in group]
            if any(form != rows[0][0] for form, _ in rows):
                self.opened()
            yield Stretch(len(rows), rows[0][0], [self._table(column) for column in zip(*(row for _, row in rows))])

    def _table(self, column: Sequence[Any]) -> Any:
        t = self.t
        parts = [t.proxy(t.numbers.value(x)) if node_of(x) or type(x) in _DTYPES else t.lifted(x) for x in column]
        with torch.enable_grad():
            return self._joined(torch.stack, parts, 0)

    def _joined(self, function: Any, parts: Sequence[TracedTensor], first_axis: int) -> Any:
        types = [(x.dtype, x.dim()) for x in parts]
        shapes = [x.state.view.shape[first_axis:] for x in parts]
        if len({*types}) > 1 or not all(all(map(is_equal, shape, shapes[0])) for shape in shapes):
            self.lessons.give_up(self.lesson, "a list whose items differ in dtype or shape")
        joined = function(parts)
        for part in parts:
            may_share(joined.state.storage, part.state.storage)
        joined.state.storage.stays_inside = "letting out an item of a list that a loop has filled"
        return joined

    def whole(self) -> Stretch:
        """All its items as one stretch."""
        if len(self.items) == 1 and type(self.items[0]) is Stretch:
            return self.items[0]
        if self._whole and [*map(id, self._whole[0])] == [*map(id, self.items)]:
            return self._whole[1]
        runs = [*self.runs()]
        if any(run.form != runs[0].form for run in runs):
            self.opened()
        columns = [[*map(self.t.lifted, column)] for column in zip(*(run.tables for run in runs))]
        with torch.enable_grad():
            return Stretch(self.size(), runs[0].form, [self._joined(torch.cat, column, 1) for column in columns])

    def prepare(self) -> None:
        """A loop is about to be recorded, which should not join the items anew in each turn."""
        if len(self.tensor_types()) == 1:
            self._whole = [*self.items], self.whole()

    def tensor_types(self) -> set[Any]:
        """The dtypes and shapes of its items. It is empty unless they are all tensors."""
        rows = [(x.form, x.tables) if type(x) is Stretch else columns_of(self.t, x) for x in self.items]
        if not all(row and row[0] is torch.Tensor for row in rows):
            return set()
        parts = [self.t.lifted(row[1][0]).state.view for row in rows if row]
        return {(seen.dtype, seen.shape[type(x) is Stretch :]) for seen, x in zip(parts, self.items)}

    def forget(self) -> None:
        self._whole = None

    def tensors(self, as_rows: Callable[[TracedTensor], Any], as_item: Callable[[TracedTensor], Any]) -> list[Any]:
        """`as_rows` of the table of each stretch, and `as_item` of each other item. All must be tensors."""
        found = []
        for item in self.items:
            if type(item) is Stretch and (rows := _rows_of(item.form, self.t.lifted(item.tables[0]))) is not None:
                found.append(as_rows(rows))
            else:
                found.append(as_item(self.t.lifted(item)) if isinstance(item, torch.Tensor) else self.opened())
        return found


class Growing(Stretched):
    """A list while a turn that appends to it is recorded. It has a stretch without tables, and then its last items.

    `earlier` is what it held before the loop. `looked_back` is how many of the items before the turn were asked for.
    """

    def __init__(self, lessons: Lessons, lesson: Lesson, items: list[Any], tail: int, length: Size) -> None:
        super().__init__(lessons, lesson, items)
        self.earlier, self.tail, self.looked_back = [*items], tail, tail
        self.uses: set[str] = set()  # the methods that have been called
        items[: len(items) - tail] = [Stretch(length - tail)]

    @property
    def appended(self) -> list[Any]:
        return self.items[1 + self.tail :]

    def opened(self) -> NoReturn:
        self.lessons.set_first_apart(
            self.lesson, "a use of a list that grows, other than to append or to read its last items"
        )

    def _call(self, name: str, *args: Any) -> Any:
        self.uses.add(name)
        if name == "insert" and type(args[0]) is int and args[0] == 0:  # the items are put in order afterwards
            return self.items.append(args[1])
        if name in ("append", "extend", "__iadd__"):
            return getattr(self.items, name)(*args)
        if name != "__getitem__" or self.t.class_of(args[0]) is not int:
            self.opened()
        index, earlier = self.t.numbers.as_size(args[0]), self.earlier
        index = index if isinstance(index, int) else index - self.size()
        if not isinstance(index, int):
            self.opened()
        if -len(self.items) < index < 0:
            return self.items[index]
        if index < 0:
            index += len(self.appended)
            self.looked_back = max(self.looked_back, -index)
        near = earlier[: index + 1] if index >= 0 else earlier[index:]
        if not -len(earlier) <= index < len(earlier) or not all(columns_of(self.t, x) for x in near):
            self.opened()
        return earlier[index]

    def runs(self) -> NoReturn:
        self.opened()

    whole = backward = like = tensors = lambda self, *args: self.opened()  # type: ignore[assignment]

    def prepare(self) -> None:
        pass
