"""A configuration as an opaque value object: a graph is specialised on it, and an archive holds it as text."""

import dataclasses
import io

import torch
from torch import Tensor

import drypoint


@dataclasses.dataclass(frozen=True)
class Limits:
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Config:
    limits: Limits
    levels: int = 16


drypoint.register_opaque_type(Limits, typ="value")
drypoint.register_opaque_type(Config, typ="value")


@drypoint.custom_op("example::posterize")
def posterize(x: Tensor, config: Config) -> Tensor:
    clipped = x.numpy().clip(config.limits.low, config.limits.high)
    return torch.from_numpy((clipped * config.levels).round() / config.levels)


@posterize.register_fake
def _(x: Tensor, config: Config) -> Tensor:
    return torch.empty_like(x)


def develop(image: Tensor, config: Config) -> Tensor:
    coarse = Config(config.limits, config.levels // 4)
    return posterize(image, config) - posterize(image * 2, coarse)


def main() -> None:
    image = torch.randn(4, 4)
    fast = drypoint.compile(develop, fullgraph=True)
    for levels in (16, 16, 32, 16):
        fast(image, Config(Limits(-1.0, 1.0), levels))
    print(f"4 calls with 2 distinct configurations: {drypoint.explain(fast).recordings} recordings")

    config, file = Config(Limits(-1.0, 1.0)), io.BytesIO()
    drypoint.save(drypoint.export(develop, (image, config)), file, targets=[])
    file.seek(0)
    program = drypoint.load(file)
    print(program)
    for name, function in (("compiled", fast), ("exported", program.module())):
        print(f"{name}: at most {(function(image, config) - develop(image, config)).abs().max():.1e} from eager")


if __name__ == "__main__":
    main()
