"""Two kernels that measure the machine: one does nothing but multiply, the other nothing but read."""

from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.llvm.builder import Module
from drypoint.ir import plan
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Expr
from drypoint.ir.plan import Argument
from drypoint.ir.pointwise import fma

_CHAINS = 12  # independent sums: enough for two units of any latency, few enough for 16 registers
_STREAMS, _SKEW = 8, 80  # places that are read side by side, and elements that keep them out of one set of the cache


def emit_limits(module: Module) -> None:
    lanes, memory = module.target.lanes(DType.f32), Expr("load", DType.f32, (), Argument("memory", 0))
    for name in (plan.MULTIPLIER, plan.READER):
        k = KernelFunction(module, name, (memory,))
        start = k.base(memory)
        sums = [
            (start + chain * lanes).load(lanes) for chain in range(_CHAINS if name == plan.MULTIPLIER else _STREAMS)
        ]
        if name == plan.MULTIPLIER:
            factor = sums[0]
            for _ in k.loop(k.begin * plan.PROBE, k.end * plan.PROBE, 2 * lanes * _CHAINS, sums):
                sums[:] = [fma(total, factor, factor) for total in sums]
        else:
            length = (k.end - k.begin) * (plan.PROBE // 4 // _STREAMS) - _SKEW
            for index in k.loop(0, length, lanes, sums):
                first = start + (k.begin * (plan.PROBE // 4) + index)
                sums[:] = [total + (first + length * i).load(lanes) for i, total in enumerate(sums)]
        k.do(f"store volatile {sum(sums[1:], sums[0])}, {start}, align 4\nret void")
