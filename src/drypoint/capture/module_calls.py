"""A short cut past the questions that torch asks at each call of a module, with the same guards."""

import collections

import torch

from drypoint.capture import torch_internals
from drypoint.capture.python.sources import MISSING
from drypoint.capture.python.tracer import Tracer

_DICTS = {dict, collections.OrderedDict}
_USUAL = {
    "__getattribute__": vars(object)["__getattribute__"],
    **dict.fromkeys(torch_internals.OWN_HOOKS, MISSING),
    **torch_internals.MODULE_CALLING,
}


def only_forwards(t: Tracer, module: torch.nn.Module) -> bool:
    """Whether a call of the module is one of its `forward`, and nothing else."""
    own, shared = t.namespace(module), t.scope(torch_internals.MODULE_GLOBALS)
    if not (torch_internals.CALLS_AS_USUAL and _is_usual(t, type(module))):
        return False
    plain = not t.guarding and t.dirty.isdisjoint((id(own), id(shared)))
    item = dict.get if plain else lambda names, name, _: t.item(names, name)
    if any(item(own, name, MISSING) is not MISSING for name in torch_internals.MODULE_CALLING):
        return False
    tables = [item(own, name, MISSING) for name in torch_internals.OWN_HOOKS]
    tables += [item(shared, name, MISSING) for name in torch_internals.GLOBAL_HOOKS]
    if plain and t.dirty.isdisjoint(map(id, tables)):
        return not any(tables)
    return {*map(type, tables)} <= _DICTS and all(map(t.is_empty, tables))


def _is_usual(t: Tracer, cls: type) -> bool:
    if (usual := t.lookups.get(key := (id(cls), id(_USUAL)))) is None:
        usual = t.lookups[key] = all(t.lookup(cls, name) is value for name, value in _USUAL.items())
        for function in filter(callable, torch_internals.MODULE_CALLING.values()) if usual else ():
            t.guard_same(function)
    return usual
