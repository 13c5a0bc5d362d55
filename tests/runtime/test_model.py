"""Exported programs, saved and then run on arrays, beside the eager originals."""

import copy
import dataclasses
import enum
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import drypoint
from drypoint import Dim, runtime
from drypoint.codegen import host_target
from tests.helpers import assert_same, run_python, snapshot
from tests.runtime import programs
from tests.runtime.programs import members_of, saved

TARGET = host_target().name


def archive_of(model, *args, dynamic_shapes=None, **kwargs):
    return saved(drypoint.export(model, args, kwargs, dynamic_shapes=dynamic_shapes), targets=TARGET)


def shipped(model, *args, **kwargs):
    return runtime.load(io.BytesIO(archive_of(model, *args, **kwargs)))


def assert_agrees(loaded, model, *tensors):
    actual = loaded(*(tensor.numpy().copy() for tensor in tensors))
    assert_same(snapshot(actual), snapshot(model(*tensors)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight, self.qkv, self.norm = self.embed.weight, nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, ids, mask):
        q, k, v = self.qkv(self.embed(ids)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return self.head(self.norm(mixed.transpose(1, 2).flatten(2)))


def tokens(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length) <= torch.randint(length, (batch, 1))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model, sizes = Encoder().eval(), {0: Dim("batch"), 1: Dim("length", max=300)}
    path = tmp_path_factory.mktemp("encoder") / "model.dry"
    path.write_bytes(archive_of(model, *tokens(2, 8), dynamic_shapes=(sizes, sizes)))
    return model, path


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"threads": 1}, {"threads": 5}, {"rebuild": True}])
def test_any_size(encoder, options):
    loaded = runtime.load(encoder[1], **options)
    for size in [(2, 8), (1, 1), (7, 131), (1, 300), (3, 5)]:
        assert_agrees(loaded, encoder[0], *tokens(*size))


def test_tied_weights_are_stored_once_and_stay_tied(encoder):
    model, path = encoder
    assert members_of(path.read_bytes())["weights.safetensors"].count(model.head.weight.detach().numpy().tobytes()) == 1
    state, program = runtime.load(path).state_dict(), drypoint.load(path)
    assert_same(snapshot(dict(sorted(state.items()))), snapshot(dict(sorted(model.state_dict().items()))), 0)
    assert program.state_dict["head.weight"] is program.state_dict["embed.weight"]


def test_load_gives_the_program_again(encoder):
    program, inputs = drypoint.load(encoder[1]), tokens(3, 4)
    assert program.range_constraints["length"].upper == 300 and program.example_inputs[0][0].shape == (2, 8)
    with torch.no_grad():
        assert_same(program.module()(*inputs), encoder[0](*inputs))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    return np.lib.stride_tricks.as_strided(array, writeable=False)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def reversed_in_memory(array):
    return array[::-1].copy()[::-1]


FORMS = [np.ndarray.tolist, np.asfortranarray, reversed_in_memory, read_only, unaligned, OnlyDLPack, torch.from_numpy]


@pytest.mark.parametrize("form", FORMS)
def test_arrays_in_any_form(encoder, form):
    loaded, (ids, mask) = runtime.load(encoder[1]), (tensor.numpy() for tensor in tokens(3, 6))
    np.testing.assert_equal(loaded(mask=form(mask), ids=form(ids)), loaded(ids, mask))


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        (np.ones((1, 2), np.int32), [[True] * 2], "ids: expected dtype int64, but got int32"),
        ([[1.5, 2]], [[True] * 2], "ids: expected dtype int64, but got float64"),
        (torch.ones(1, 2).bfloat16(), [[True] * 2], "ids: expected dtype int64, but got bfloat16"),
        (torch.ones(1, 2).to(torch.float8_e5m2), [[True] * 2], "ids: .* cannot take through DLPack"),
        (torch.full((1, 2), 1j).conj().imag, [[True] * 2], "ids: .*lazily negated"),
        ([1, 2], [[True] * 2], "ids: expected rank 2"),
        ([[1], [1, 2]], [[True] * 2], "ids: expected a tensor"),
        ([[1, 2]], [[True] * 3], r"mask.shape\[1\]: expected 2 .* but got 3"),
        ([[1] * 301], [[True] * 301], r"ids.shape\[1\]: .*length <= 300, but got 301"),
    ],
)
def test_wrong_inputs(encoder, ids, mask, message):
    with pytest.raises(drypoint.InputError, match=message):
        runtime.load(encoder[1])(ids, mask)


def test_an_index_out_of_range_is_an_index_error(encoder):
    loaded = runtime.load(encoder[1])
    with pytest.raises(IndexError):
        loaded([[50]], [[True]])
    assert_agrees(loaded, encoder[0], *tokens(1, 2))


def test_threads_call_at_once(encoder):
    loaded, cases = runtime.load(encoder[1]), [tokens(1 + number % 3, 5 + 9 * number) for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: loaded(*case), cases * 5))
    assert_same(snapshot(results), snapshot([encoder[0](*case) for case in cases]) * 5)


def test_the_gil_is_released():
    """The call can end only if another thread writes to its input meanwhile."""
    text = """
        graph test(turn: i64[()], flag: i64[1]):
          one = full dtype=i64, shape=(), value=1
          none = full dtype=i64, shape=(), value=0
          most = full dtype=i64, shape=(), value=300000000
          place = bit_and turn, none
          seen = gather flag, place
          waiting = lt seen, one
          patient = lt turn, most
          more = bit_and waiting, patient
          return more
        graph body(turn: i64[()], flag: i64[1]):
          one = full dtype=i64, shape=(), value=1
          next = add turn, one
          return next
        graph forward(start: i64[()], flag: i64[1]):
          turns = while_loop start, flag, body=graph.body, test=graph.test
          return turns
    """
    loaded, flag = runtime.load(io.BytesIO(saved(programs.program_of(text, {}), targets=TARGET))), np.zeros(1, np.int64)
    threading.Timer(0.05, flag.fill, [1]).start()
    assert loaded(0, flag) < 300000000


@pytest.mark.linux
def test_without_torch_and_after_a_fork(encoder, tmp_path):
    model, path = encoder
    ids, mask = tokens(8, 200)
    np.savez(tmp_path / "case.npz", ids=ids, mask=mask, expected=model(ids, mask).detach())
    code = """
        import multiprocessing, sys
        import numpy as np
        from drypoint import runtime

        model, case = runtime.load(sys.argv[1], threads=3), dict(np.load(sys.argv[2]))

        def is_right(_):
            return bool(np.allclose(model(case["ids"], case["mask"]), case["expected"], atol=2e-3))

        before = is_right(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(before, pool.map(is_right, range(2)), is_right(0), {"torch", "llvmlite"} & set(sys.modules))
    """
    assert run_python(code, path, tmp_path / "case.npz") == "True [True, True] True set()\n"


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: list


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


def test_nested_arguments_and_constants():
    def function(pair, *, options):
        total = (pair[0] * options["scale"] + pair[1]["y"]).to(options["dtype"])
        return Result(total, [None, total.shape[0], {"mode": options["mode"]}])

    x, y = torch.randn(2, 3)
    options = {"scale": 2.5, "dtype": torch.float64, "mode": Mode.FAST}
    archive = archive_of(function, (x, {"y": y}), options=options)
    expected, loaded = function((x, {"y": y}), options=options), runtime.load(io.BytesIO(archive))
    result = loaded((x.numpy(), {"y": y.numpy()}), options=dict(reversed(options.items())))
    assert_same(snapshot(result.total), expected.total)
    assert result["parts"][:2] == [None, 3]
    with pytest.raises(drypoint.InputError, match=r"options\['scale'\]: expected 2.5"):
        loaded((x.numpy(), {"y": y.numpy()}), options=options | {"scale": 1.0})
    assert_same(drypoint.load(io.BytesIO(archive)).module()((x, {"y": y}), options=options), expected)


def test_branches_loops_and_sizes_that_depend_on_data():
    def function(x):
        x = drypoint.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        turns, x = drypoint.while_loop(
            lambda turns, x: x.abs().sum() < 50, lambda turns, x: (turns + 1, x * 2), (torch.tensor(0), x)
        )
        return turns, x[x > 1]

    loaded = shipped(function, torch.randn(5), dynamic_shapes=({0: Dim("n")},))
    for x in (torch.rand(9), -torch.rand(1), torch.randn(40)):
        assert_agrees(loaded, function, x)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += x
        return functional.dropout(self.total.expand(4, 3), 0.5)


def test_state_and_random_numbers_persist_until_reset():
    loaded = shipped(Running(), torch.zeros(3))
    loaded.manual_seed(5)
    for _ in range(2):
        model, inputs = Running(), torch.randn(3, 3)
        torch.manual_seed(5)
        for x in inputs:
            assert_agrees(loaded, model, x)
        assert_same(snapshot(loaded.state_dict()), dict(model.state_dict()))
        loaded.reset()


def test_an_input_is_changed_in_place():
    loaded, x = shipped(lambda x: x.mul_(2).sum(), torch.ones(2, 3)), np.ones((3, 2), np.float32)
    assert loaded(x.T) == 12 and (x == 2).all()
    with pytest.raises(drypoint.InputError, match="must be a writable array"):
        loaded(read_only(x.T))


def test_bfloat16_is_float32_to_numpy():
    model, x = nn.Linear(8, 4).bfloat16(), torch.randn(3, 8).bfloat16()
    assert_same(snapshot(shipped(model, x)(x.float().numpy())), model(x).detach().float(), 2e-2)


@torch.library.custom_op("shipping::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scale.register_fake(lambda x, factor: torch.empty_like(x))


def test_custom_operators_are_given_at_load():
    def function(x):
        return scale(x.exp().T, 3.0) + 1

    archive, x = archive_of(function, torch.randn(2, 3), dynamic_shapes=({0: Dim("n")},)), torch.randn(5, 3)
    assert_agrees(runtime.load(io.BytesIO(archive), ops={"shipping::scale": np.multiply}), function, x)
    with pytest.raises(drypoint.ArchiveError, match=r"calls shipping::scale.*ops="):
        runtime.load(io.BytesIO(archive))
    with pytest.raises(RuntimeError, match=r"shipping::scale gave float32 of shape \[5\]"):
        runtime.load(io.BytesIO(archive), ops={"shipping::scale": lambda x, factor: x[0]})(x)


def test_save_names_the_operators_that_need_torch():
    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="need torch: aten::linalg_matrix_exp"):
        archive = archive_of(lambda x: torch.linalg.matrix_exp(x), x)
    assert_same(drypoint.load(io.BytesIO(archive)).module()(x), torch.linalg.matrix_exp(x))


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 1e-2)

    def forward(self, x, y):
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.net(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_training_step(steps_before):
    trainer, batches = Trainer(), [(torch.randn(8, 6), torch.randint(3, (8,))) for _ in range(12)]
    for batch in batches[:steps_before]:
        trainer(*batch)
    loaded = shipped(copy.deepcopy(trainer), *batches[0])
    for batch in batches:
        assert_agrees(loaded, trainer, *batch)
    state = loaded.state_dict()
    assert_same(snapshot({name: state[name] for name in trainer.state_dict()}), dict(trainer.state_dict()), 1e-3)
