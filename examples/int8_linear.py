"""A linear layer whose weight is an int8 tensor subclass. Its arithmetic is compiled like any other."""

import torch
from torch import Tensor, nn

import drypoint

aten = torch.ops.aten


class Int8Tensor(Tensor):
    """A matrix of floats, held as int8 `codes` times `scales`, which broadcast over them."""

    def __new__(cls, codes: Tensor, scales: Tensor) -> "Int8Tensor":
        return Tensor._make_wrapper_subclass(cls, codes.shape, strides=codes.stride(), dtype=scales.dtype)

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.codes, self.scales = codes, scales

    @classmethod
    def of(cls, weight: Tensor) -> "Int8Tensor":
        """With a scale for each row."""
        scales = weight.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
        return cls((weight / scales).round().to(torch.int8), scales)

    def floats(self) -> Tensor:
        return self.codes.to(self.scales.dtype) * self.scales

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, shape: object, strides: object) -> "Int8Tensor":
        return Int8Tensor(inner["codes"], inner["scales"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (aten.detach.default, aten.t.default):
            return cls(op(args[0].codes), op(args[0].scales))
        if op not in (aten.mm.default, aten.addmm.default, aten.linear.default):
            raise NotImplementedError(f"Int8Tensor does not have {op}")
        return op(*[x.floats() if isinstance(x, cls) else x for x in args], **(kwargs or {}))

    def __repr__(self) -> str:
        return f"Int8Tensor({self.floats()})"


def new_model() -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10, bias=False))
    for layer in (model[0], model[2]):
        layer.weight = nn.Parameter(Int8Tensor.of(layer.weight.detach()), requires_grad=False)
    return model


@torch.no_grad()
def main() -> None:
    model, x = new_model(), torch.randn(5, 64)
    fast = drypoint.compile(model, fullgraph=True)
    program = drypoint.export(model, (x,), dynamic_shapes=({0: drypoint.Dim("batch")},))
    print(program)
    fast(x)
    for name, function in (("compiled", fast), ("exported", program.module())):
        print(f"{name}: at most {(function(x) - model(x)).abs().max():.1e} from eager")
    print("left to torch:", drypoint.explain(fast).torch_ops)


if __name__ == "__main__":
    main()
