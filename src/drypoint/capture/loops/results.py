"""Give the program what a rolled loop leaves behind: its variables, its lists, and the tensors that it has changed."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import torch

from drypoint.capture.loops.body import Body
from drypoint.capture.loops.gradients import Differentiable
from drypoint.capture.loops.growth import Length
from drypoint.capture.loops.settling import Grown, Path, Row, Settler
from drypoint.capture.loops.sharing import may_share
from drypoint.capture.loops.stretches import Stretch, Stretched
from drypoint.capture.tensors.memory import Storage, TracedTensor, View
from drypoint.host import internals
from drypoint.ir import pointwise as pw
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import Value
from drypoint.pytrace.turns import Ending


class Results:
    """Adds the loop of a settled turn to the graph."""

    def __init__(self, settler: Settler) -> None:
        self.t, self.settler, self.paths = settler.t, settler, settler.ending_paths
        self.leaves = [*settler.heap.leaves]
        self._tracked = {_key_of(key) for path in self.paths for key, x in path.tensors.items() if x.requires_grad}
        self.body = Body(settler, {key: settler.start_of(key) for key in settler.carried}, bool(self._tracked))

    def ending(self) -> Ending:
        settler, body = self.settler, self.body
        tensors = self._tensors()
        repeated = self._note_sharing(tensors)
        self._write_back(tensors)
        outcome = self._outcome()
        for key in settler.carried:
            if isinstance(key, int):
                self.leaves[key] = tensors[key] if key in tensors else self._number(key, outcome)
        for at, constant in outcome.constants.items() if outcome else ():
            self.leaves[at] = constant
        lists = [(grown, [*grown.items]) for grown in settler.grown.values()]
        variables = settler.heap.filled(self.leaves)
        for grown, earlier in lists:
            tables = [tensors[key] for key in body.tables if key[0] is grown]
            apart = repeated.isdisjoint(key for key in body.tables if key[0] is grown)
            grown.items[:] = [Stretch(tables[0].state.view.shape[0], grown.form, tables, apart=apart)] if tables else []
            if passed_on := self._passed_on(grown):
                grown.items[:] = [passed_on]
            filled = Stretched(settler.lessons, settler.lesson, grown.items)
            grown.items[:] = [*filled.backward(), *earlier] if "insert" in grown.uses else [*earlier, *grown.items]
        return Ending(outcome.exit if outcome else None, variables)

    def _passed_on(self, grown: Grown) -> Stretch | None:
        """The rows of a tensor, if all that the turns do to `grown` is to append each of those in order."""
        if grown.each != 1 or grown.form is not torch.Tensor or any(path.exit is not None for path in self.paths):
            return None
        lists = [filled.items for filled in self.t.partial.values() if isinstance(filled, Stretched)]
        for stretch in (item for items in lists for item in items if type(item) is Stretch):
            if stretch.is_unbound and stretch.length == self.settler.length:
                rows = {id(row.tensor): row.position for row in stretch.taken if row.stretch is stretch}
                if all(rows.get(id(path.tensors[Row(grown, 0, 0)])) == path.turn.counter for path in self.paths):
                    return stretch if all(row.is_unchanged for row in stretch.taken) else None
        return None

    def _outcome(self) -> Path | None:
        first, *others = self.body.outcomes
        for number, outcome in enumerate(others, 2):
            if self.t.numbers.of_value(pw.eq(self.body.ending, number)):
                return outcome
        return first

    def _number(self, at: int, outcome: Path | None) -> Any:
        numbers, path = self.t.numbers, outcome or self.paths[0]
        if self.body.is_solved and self.settler.carried[at].step is not None and self.body.turns is not None:
            last = path.leaves[at]
            size = last if type(last) is int else last.node.size
            if size is not None and not path.turn.names & {x.name for x in sizes.symbols(path.turn.at(size, 0))}:
                return numbers.of_size(path.turn.at(size, self.body.turns - 1))
        return numbers.of_value(self.body.results[at])

    def _tensors(self) -> dict[Hashable, TracedTensor]:
        t, settler, tensors = self.t, self.settler, dict[Hashable, TracedTensor]()
        for key, value in self.body.results.items():
            if isinstance(key, int) and (growth := settler.carried[key].growth):
                tensors[key] = t.proxy(growth.front(value, self.body.final_size(Length(key, growth))))
            elif isinstance(key, int) and isinstance(self.leaves[key], torch.Tensor):
                tensors[key] = t.recorder.tensor(value, settler.view(self.leaves[key]))
            elif key in self._tracked:
                tensors[key] = t.proxy(value)
        for key, value in self.body.tables.items():
            tensors[key] = self._table(key, value)
        if self._tracked:
            starts = {key: self._original(key) for key, carried in settler.carried.items() if carried.tracked}
            ends = {key: x.state.storage for key, x in tensors.items() if isinstance(key, int)}
            tensors |= Differentiable(self.body, starts, ends).attach(
                {k: x for k, x in tensors.items() if k in self._tracked}
            )
        return tensors

    def _original(self, key: Any) -> TracedTensor:
        if isinstance(key, int):
            return self.t.lifted(self.leaves[key])
        return next(x for path in self.paths for x, entry in path.turn.aliases.values() if entry.state.storage is key)

    def _table(self, key: Hashable, value: Value) -> TracedTensor:
        """Its rows lie as the items do, if they can."""
        rows = [x.state.view for path in self.paths for row, x in path.tensors.items() if _key_of(row) == key]
        seen = View.of(value.type)
        is_alike = all(row.dense and layout.same(row.shape, row.strides, rows[0].strides) for row in rows)
        if rows and is_alike:
            seen = seen._replace(strides=(seen.strides[0], *rows[0].strides))
        table = self.t.recorder.tensor(value, seen)
        table.state.storage.stays_inside = "" if is_alike else "letting out an item of a list that a loop has filled"
        return table

    def _note_sharing(self, tensors: dict[Hashable, TracedTensor]) -> set[Hashable]:
        """Results that are one tensor in every turn become one. Those that may share memory must not show it.

        Gives the keys of the tables in which two rows may share theirs.
        """
        variables = [key for key in tensors if isinstance(key, int)]
        for at in variables:
            same = next(x for x in variables if all(path.tensors[x] is path.tensors[at] for path in self.paths))
            tensors[at] = tensors[same]
        shared, handed_on = set[Hashable](), list[tuple[Hashable, Hashable]]()
        repeated: set[Hashable] = set()
        for path in self.paths:
            holders: dict[Storage, Hashable] = {}
            rows = collections.Counter(x.state.storage.origin for key, x in path.tensors.items() if type(key) is Row)
            for key, x in ((_key_of(key), x) for key, x in path.tensors.items() if not isinstance(key, Storage)):
                made, result = x.state.storage.origin, tensors[key].state.storage
                result.stays_inside = result.stays_inside or x.state.storage.stays_inside
                sources = [at for at, x in path.entries.items() if type(at) is int and x.state.storage.origin is made]
                for at in sources:
                    handed_on.append((key, at))
                    may_share(result, self.settler.state(self.leaves[at]).storage)
                if made.graph is not path.turn.graph:
                    may_share(result, made)
                may_share(result, tensors[holders.setdefault(made, key)].state.storage)
                if sources or made.graph is not path.turn.graph or holders[made] != key:
                    shared.update((key, holders[made]))
                if sources or made.graph is not path.turn.graph or rows[made] > 1:
                    repeated.add(key)
        for key, source in handed_on:  # what a variable held in an earlier turn is shared just as its last tensor is
            if source in shared:
                may_share(tensors[key].state.storage, tensors[source].state.storage)
        return repeated

    def _write_back(self, tensors: dict[Hashable, TracedTensor]) -> None:
        for key, value in self.body.results.items():
            if isinstance(key, Storage) and key in tensors:
                with torch.enable_grad():
                    self._original(key).copy_(tensors[key])
                    self.t.tape.note([self._original(key)])
            elif isinstance(key, Storage):
                self.t.recorder.overwrite(key, value)
        for path in self.paths:
            aliases = path.turn.aliases.values()
            internals.bump_versions([x for x, entry in aliases if internals.version(entry.tensor)])


def _key_of(key: Hashable) -> Hashable:
    """The key of the result that a tensor of a path goes to."""
    return (key.grown, key.column) if isinstance(key, Row) else key
