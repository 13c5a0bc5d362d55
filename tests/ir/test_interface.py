import collections
import dataclasses
import json

import numpy as np
import pytest

import drypoint
from drypoint.ir import signature as s
from drypoint.ir import sizes
from drypoint.ir.graph import IRError
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.parser import parse_graph
from drypoint.ir.trees import Record, flatten
from drypoint.runtime.format.interface import from_data, to_data

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: object


def split(value):
    return flatten(value, lambda part: isinstance(part, np.ndarray))


def program():
    graph = parse_graph("graph f(x: f32[n, 3], y: f32[2 * n + 1]) where 1 <= n <= 8:\n return x")
    n = sizes.of(graph.symbols[0])
    arguments = [s.TensorArgument("x"), s.TensorArgument("y"), s.ConstantArgument("k", -0.0)]
    results = [s.TensorArgument("x"), s.ConstantArgument("", None)]
    signature = s.GraphSignature(
        [s.InputSpec(s.InputKind.USER_INPUT, arg) for arg in arguments],
        [s.OutputSpec(s.OutputKind.USER_OUTPUT, arg) for arg in results],
    )
    call = s.CallSpec(split(((0,), {"more": {"y": 0, "k": 0}}))[1], split(Pair(0, 0))[1])
    return graph, s.Interface(signature, call, ("x", "more"), (s.Constraint(n % 3 - 2, "!=", "m.py:3"),))


@pytest.mark.parametrize(
    "value", [(1, [2, {"a": None}]), Pair(1, Point(2, 3)), collections.OrderedDict(b=1, a=2), collections.deque([1, 2])]
)
def test_values_are_rebuilt(value):
    leaves, tree = split(value)
    again = []
    tree.match(value, "v", again)
    assert again == leaves and tree.unflatten(leaves) == value and type(tree.unflatten(leaves)) is type(value)


def test_unknown_classes_get_stand_ins():
    leaves, tree = split(Point(1, 2))
    record = dataclasses.replace(tree, cls=None, name="nowhere:Point").unflatten(leaves)
    assert type(record) is Record and (record.x, record["y"], record[0]) == (1, 2, 1)


def test_interface_survives_json():
    graph, interface = program()
    again = from_data(json.loads(json.dumps(to_data(interface))))
    again.verify(graph)
    assert again == interface and again.result([7], classes=False).a == 7
    with pytest.raises(IRError, match="malformed"):
        from_data({**to_data(interface), "positional": [1]})


def check(*args, **kwargs):
    def adopt(leaf, dtype):
        return (leaf, leaf.dtype.name, leaf.shape) if isinstance(leaf, np.ndarray) else None

    return InputChecker(*program()).check(args, kwargs, adopt)[1]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_symbols_are_solved():
    assert check(more={"k": -0.0, "y": zeros(9)}, x=zeros(4, 3)) == {"n": 4}


@pytest.mark.parametrize(
    ("x", "more", "message"),
    [
        (zeros(9, 3), {"y": zeros(19), "k": -0.0}, r"x.shape\[0\]: expected n with 1 <= n <= 8, but got 9"),
        (zeros(1, 3), {"y": zeros(4), "k": -0.0}, r"more\['y'\].shape\[0\]: expected 3 .* but got 4"),
        (zeros(1, 3), {"y": zeros(3), "k": 0.0}, "expected -0.0.* but got 0.0"),
        (zeros(1, 3), {"y": zeros(3)}, "more: expected a dict with 'y', 'k', but got a dict with 'y'"),
        (zeros(3), {"y": zeros(3), "k": -0.0}, "x: expected rank 2"),
        (np.zeros((1, 3)), {"y": zeros(3), "k": -0.0}, "x: expected dtype float32, but got float64"),
        (zeros(2, 3), {"y": zeros(5), "k": -0.0}, "m.py:3 needs, but got n = 2"),
    ],
)
def test_wrong_inputs_are_named(x, more, message):
    with pytest.raises(drypoint.InputError, match=message):
        check(x, more)
