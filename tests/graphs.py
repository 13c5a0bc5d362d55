"""Run a graph's text on native code, with no recorder in between."""

import ctypes
import mmap
import sys
import textwrap

import torch

from drypoint.backend.images import build_image
from drypoint.codegen import host_target
from drypoint.execution.native import _openmp
from drypoint.ir import sizes
from drypoint.ir.parser import parse_graph
from drypoint.passes import make_plan
from drypoint.runtime.native.executable import Executable

NO_ACCESS = 1  # Windows' PAGE_NOACCESS


class CheckFailed(Exception):
    pass


def parse(text):
    return parse_graph(textwrap.dedent(text))


def at_the_brink(shape, strides, dtype):
    """A dense tensor, with a page that cannot be read or written right after it."""
    length = torch.Size(shape).numel() * dtype.itemsize
    room = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    page = ctypes.c_void_p(memory.data_ptr() + room)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, NO_ACCESS, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    return memory[room - length : room].view(dtype).as_strided(shape, strides)


class NativeGraph:
    """Takes one tensor for each input, laid out as the graph declares, and the value of each symbol by keyword."""

    threads = 2

    def __init__(self, graph, target=None):
        target = target or host_target()
        self.plan = make_plan(parse(graph) if isinstance(graph, str) else graph, target)
        self.image = build_image(self.plan.kernels, target)
        self.executable = None

    def __call__(self, *inputs, **symbols):
        addresses = [tensor.data_ptr() for tensor in inputs]
        self.executable = self.executable or Executable(self.plan, self.image, addresses, _openmp(), 2)
        self.outputs = {}
        for number, output in enumerate(self.plan.outputs):
            known = all(symbol.name in symbols for symbol in sizes.symbols(output))
            addresses.append(self.allocate(number, symbols) if known else 0)
        if status := self.executable.run(addresses, self.threads, symbols, self):
            raise CheckFailed(self.plan.checks[status - 1].message if status > 0 else "a size is out of range")
        return [self.outputs[number] for number in range(len(self.outputs))]

    def allocate(self, number, symbols):
        (dtype, shape), strides = self.plan.outputs[number]
        shape, strides = (sizes.evaluator(part)(symbols) for part in (shape, strides))
        self.outputs[number] = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.long_name))
        return self.outputs[number].data_ptr()


def run_graph(text, *inputs, **symbols):
    return NativeGraph(text)(*inputs, **symbols)
