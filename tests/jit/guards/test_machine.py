"""The native entry, beside the generated Python that it stands in for."""

import collections
import gc
import io
import itertools
import random
import sys
import weakref

import numpy as np
import pytest
import torch

import drypoint
from drypoint.host.tensors import apart
from drypoint.jit.guards import machine
from drypoint.jit.wrappers import dispatchers
from drypoint.pytrace import kinds
from drypoint.pytrace.sources import Guard, Source, compile_guards, distinct, items
from tests.helpers import assert_compiles, assert_same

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
    return [*tensors, *numbers, *containers, samples, samples.__code__, globals()]


TESTS = [
    *("{0}", "not {0}", "{0} is {1}", "type({0}) is {1}", "{0} == {1}", "{1} not in {0}", "'ndim' not in {0}"),
    *("{0} is {1} or {2}({0}, {1})", "{0}.is_contiguous()", "{0}.dim() == {1}"),
    *("{0}.__code__ is {1}", "{0}.__globals__ is {1}"),
    *("{0}.is_cpu is {1}", "{0}.dtype is {1}", "{0}.requires_grad is {1}", "not ({0}.is_neg() or {0}.is_conj())"),
    *("{0}.shape == {1}", "{0}.stride() == {1}", "{0} and {0} is not {1}", "0 <= {0} <= {1}", "len({0}) == 2"),
]
VALUES = [
    *("{0}[{1}]", "{0}.shape[{1}]", "{0}.stride({1})", "{0}.data_ptr()", "{0}.ndim", "getattr({0}, {1})", "len({0})"),
    *("dict.get({0}, {1}, None)", "({0}, ({1},), ())", "[*{0}]", "{2}({0}, {1})", "kwargs", "len(args) * 2"),
    "{0}['ndim']",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("template", TESTS + VALUES)
def test_a_template_means_what_it_means_in_python(template):
    source = Source(template, A, B, kinds.same)
    guards = [Guard(Source("{0} is None", Source("function")), None, 0)]
    guards.append(Guard(source if template in TESTS else Source("({0},)", source), None, 0))
    wanted = items([] if template in TESTS else [source])
    native, python = machine.matcher(guards, wanted), compile_guards(guards, wanted)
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


def test_what_is_remembered_of_a_dict_goes_with_any_change():
    class Holder:
        pass

    names = Source("{1}({0})", A, kinds.own_dict)
    lacks = Guard(Source("{1} not in {0}", names, "b"), None, 0)
    native, holder, other = machine.matcher([lacks], items([Source("{0}[{1}]", names, "a")])), Holder(), Holder()
    other.a = "other"
    for turn in range(300):
        holder.a = [turn]
        assert native(None, (holder,), {}) == native(None, (holder,), {}) == ([turn],)
        if turn % 70 == 0:
            holder.b = turn
            assert native(None, (holder,), {}) == 0 and native(None, (other,), {}) == ("other",)
            holder.__dict__ = {}
            assert native(None, (holder,), {}) == 0


def test_overlaps_and_repeats_are_found_as_in_python():
    chance, outcomes = random.Random(0), set()
    addresses, extents = (items([Source("{0}[{1}]", part, number) for number in range(5)]) for part in (A, B))
    tests = [Source("{1}({0})", addresses, distinct), Source("{1}({0}, {2}, {3})", addresses, apart, extents, {1, 3})]
    guards = [Guard(test, None, 0) for test in tests]
    native, python = machine.matcher(guards, items([])), compile_guards(guards, items([]))
    for _ in range(3000):
        call = None, (chance.choices(range(40), k=5), chance.choices(range(6), k=5)), {}
        assert native(*call) == python(*call), call
        outcomes.add(python(*call))
    assert outcomes == {0, 1, ()}


def test_references_are_given_back_whatever_happens():
    class Interrupting:
        def __bool__(self):
            raise KeyboardInterrupt

    held = Source("{0}[{1}]", A, "held")
    native = machine.matcher([Guard(held, None, 0), Guard(Source("{0}.ndim", held), None, 0)], items([held, A]))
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
    alive, native = (
        weakref.ref(constant),
        machine.matcher([Guard(Source("{0} == {1}", A, constant), None, 0)], items([])),
    )
    del constant
    gc.collect()
    assert native(None, ({"a set"},), {}) == ()
    del native
    assert alive() is None


def test_a_failed_self_test_leaves_the_work_to_python(monkeypatch):
    monkeypatch.setattr(machine, "_type_offset", lambda: 0)
    monkeypatch.setattr(machine, "machine", machine.machine.__wrapped__)
    match = machine.matcher([Guard(Source("type({0}) is {1}", A, int), None, 0)], items([A]))
    assert match.__name__ != "native_entry" and (match(None, (3,), {}), match(None, ("3",), {})) == ((3,), 0)


def shortcut_only(fast):
    """From here on, a call that does not take the shortcut fails."""
    dispatchers(fast)[0]._call = None


def test_a_steady_call_runs_no_python_but_the_wrapper_and_the_effects():
    model, x, called = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()), torch.randn(2, 3), []
    with torch.no_grad():
        fast = assert_compiles(model, x)
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        result = fast(x)
        sys.setprofile(None)
        assert_same(result, model(x))
    assert called == ["__call__", "__call__", "run"]


def test_the_shortcut_takes_any_size_and_makes_ordinary_tensors():
    def function(x):
        return torch.cat([x, x[1:]]).T.sin(), x.sum(1) > 0

    fast = drypoint.compile(function, dynamic=True)
    for _ in range(2):
        fast(torch.randn(5, 3))
    shortcut_only(fast)
    for rows, columns in [(5, 3), (900, 7), (4, 2), (900, 7)]:
        x = torch.randn(rows, columns)
        results, expected = fast(x), function(x)
        assert_same(results, expected)
        assert results[0].stride() == expected[0].stride()
    results[0].resize_(9999).requires_grad_().sum().backward()


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_shortcut_is_for_its_own_modes(mode):
    def function(x):
        return x @ weight, torch.ones(1)

    def facts(results):
        return [(x.dtype, x.device, x.requires_grad, x.is_inference()) for x in results]

    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(2, 3)
    fast = assert_compiles(function, x)
    with torch.no_grad():
        for context in (mode, torch.no_grad):
            with context():
                assert all(facts(fast(x)) == facts(function(x)) for _ in range(3))


def test_the_shortcut_follows_the_number_of_threads():
    x, before = torch.randn(300, 300), torch.get_num_threads()
    fast = drypoint.compile(lambda x: (x @ x).softmax(0))
    try:
        for count in (1, 1, 1, 4, 4, 2):
            torch.set_num_threads(count)
            assert_same(fast(x), (x @ x).softmax(0))
    finally:
        torch.set_num_threads(before)
    assert drypoint.explain(fast).compiled_calls == 5


def test_an_error_in_an_effect_is_raised_and_nothing_runs_twice(monkeypatch):
    def function(x):
        x.add_(1)
        print("changé")
        return x

    fast, x = drypoint.compile(function), torch.zeros(2)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    for _ in range(2):
        fast(x)
    shortcut_only(fast)
    monkeypatch.setattr("drypoint.jit.variant.is_alone", lambda: True)  # the test runner may have threads
    sys.stdout.reconfigure(encoding="ascii")
    with pytest.raises(UnicodeEncodeError):
        fast(x)
    assert x.tolist() == [3, 3]


def test_compile_works_without_the_entry(monkeypatch):
    monkeypatch.setattr("drypoint.jit.variant.machine", lambda: None)
    assert dispatchers(assert_compiles(torch.nn.Linear(3, 4), torch.randn(2, 3)))[0].variants[0].shortcut is None
