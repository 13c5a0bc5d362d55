"""The native entry, beside the generated Python that it stands in for."""

import collections
import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
import torch

from drypoint.capture.python import kinds
from drypoint.capture.python.sources import Guard, Source, compile_guards, items
from drypoint.jit import entry

A, B = Source("args[0]"), Source("args[{0}]", 1)


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return (7, 7) if function == torch.Tensor.shape.__get__ else super().__torch_function__(function, types, args)


def samples():
    base = torch.randn(2, 3)
    with torch.inference_mode():
        inferred = torch.ones(2, 3)
    complex_ones = torch.ones(2, 3, dtype=torch.complex64)
    tensors = [base, base.T, base[1], base[0, 0], base[:0], base.long(), base.to("meta"), base.to_sparse(), inferred]
    tensors += [torch.nn.Parameter(base), torch.nn.Parameter(base).view(2, 3), base.as_subclass(Subclass)]
    tensors += [complex_ones.conj(), complex_ones.conj().imag, torch.ones([1] * 7), torch.zeros(2, dtype=torch.bits8)]
    numbers = [0, 1, 2, -1, 1.0, float("nan"), 2**70, True, False, None, "ndim", slice(1), torch.float32, torch.bits8]
    containers = [
        (),
        (2, 3),
        (3, 1),
        [2, 3],
        {"ndim": 1},
        collections.OrderedDict(),
        np.ones((2, 3)),
        dict,
        torch.Tensor,
    ]
    return tensors + numbers + containers


TESTS = [
    *(
        "{0}",
        "not {0}",
        "{0} is {1}",
        "type({0}) is {1}",
        "{0} == {1}",
        "{1} not in {0}",
        "{0} is {1} or {2}({0}, {1})",
    ),
    *("{0}.is_cpu is {1}", "{0}.dtype is {1}", "{0}.requires_grad is {1}", "not ({0}.is_neg() or {0}.is_conj())"),
    *("{0}.shape == {1}", "{0}.stride() == {1}", "{0} and {0} is not {1}", "0 <= {0} <= {1}", "len({0}) == 2"),
]
VALUES = [
    *("{0}[{1}]", "{0}.shape[{1}]", "{0}.stride({1})", "{0}.data_ptr()", "{0}.ndim", "getattr({0}, {1})", "len({0})"),
    *("dict.get({0}, {1}, None)", "({0}, ({1},), ())", "[*{0}]", "{2}({0}, {1})", "kwargs", "len(args) * 2"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("template", TESTS + VALUES)
def test_a_template_means_what_it_means_in_python(template):
    source = Source(template, A, B, kinds.same)
    guards = [Guard(Source("{0} is None", Source("function")), None, 0)]
    guards.append(Guard(source if template in TESTS else Source("({0},)", source), None, 0))
    wanted = items([] if template in TESTS else [source])
    native, python = entry.matcher(guards, wanted), compile_guards(guards, wanted)
    assert native.__name__ == "native_entry"

    def identities(outcome):
        return [*map(identities, outcome)] if type(outcome) in (tuple, list) else summary(outcome)

    def summary(item):
        return repr(item) if type(item) in (bool, int, float, str) else (type(item), getattr(item, "dtype", None))

    passed = 0
    for pair in itertools.product(samples(), repeat=2):
        expected = python(None, pair, {})
        assert identities(native(None, pair, {})) == identities(expected), [*map(summary, pair)]
        passed += expected != 1
    assert passed and native("not None", pair, {}) == 0


def test_references_are_given_back_whatever_happens():
    class Interrupting:
        def __bool__(self):
            raise KeyboardInterrupt

    held = Source("{0}[{1}]", A, "held")
    native = entry.matcher([Guard(held, None, 0), Guard(Source("{0}.ndim", held), None, 0)], items([held, A]))
    for value, outcome in [(torch.ones(1), tuple), ([], int), ([1], int), (Interrupting(), KeyboardInterrupt)]:
        holder = {"held": value}
        before = sys.getrefcount(value), sys.getrefcount(holder)
        for _ in range(3):
            try:
                found = type(native(None, (holder,), {}))
            except KeyboardInterrupt:
                found = KeyboardInterrupt
            assert found is outcome
        assert (sys.getrefcount(value), sys.getrefcount(holder)) == before


def test_a_table_keeps_its_constants_as_long_as_it_lives():
    constant = {"a set"}
    alive, native = weakref.ref(constant), entry.matcher([Guard(Source("{0} == {1}", A, constant), None, 0)], items([]))
    del constant
    gc.collect()
    assert native(None, ({"a set"},), {}) == ()
    del native
    assert alive() is None


def test_a_failed_self_test_leaves_the_work_to_python(monkeypatch):
    monkeypatch.setattr(entry, "_type_offset", lambda: 0)
    monkeypatch.setattr(entry, "machine", entry.machine.__wrapped__)
    match = entry.matcher([Guard(Source("type({0}) is {1}", A, int), None, 0)], items([A]))
    assert match.__name__ != "native_entry" and (match(None, (3,), {}), match(None, ("3",), {})) == ((3,), 0)
