"""Wrapper tensor subclasses, written in the usual ways."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

import drypoint


class Pair(torch.Tensor):
    """Each operator acts on both of its tensors."""

    @staticmethod
    def __new__(cls, left, right, label="pair"):
        return torch.Tensor._make_wrapper_subclass(
            cls, left.shape, left.stride(), left.storage_offset(), dtype=left.dtype, device=left.device
        )

    def __init__(self, left, right, label="pair"):
        super().__init__()
        self.left, self.right, self.label = left, right, label

    def __tensor_flatten__(self):
        return ["left", "right"], {"label": self.label}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(inner["left"], inner["right"], context["label"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        label = next(x.label for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        sides = [
            pytree.tree_map_only(cls, lambda x, side=side: getattr(x, side), (args, kwargs or {})) for side in SIDES
        ]
        left, right = (op(*positional, **named) for positional, named in sides)
        made = pytree.tree_map(lambda a, b: cls(a, b, label) if torch.is_tensor(a) else a, left, right)
        return return_and_correct_aliasing(op, args, kwargs or {}, made)


SIDES = ("left", "right")


class AllowedPair(Pair):
    @drypoint.allow_in_graph
    def __init__(self, left, right, label="pair"):
        super().__init__(left, right, label)


class Scaled(torch.Tensor):
    """It takes `linear` as a function, and keeps its parts in slots."""

    __slots__ = ("codes", "scale")

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, shape, strides):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            x, weight, *bias = args
            return function(x * weight.scale, weight.codes.float(), *bias)
        if function in (torch.nn.functional.relu, torch.Tensor.mul):
            return function(args[0].codes * args[0].scale, *args[1:], **(kwargs or {})) + 100
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in VIEWS:
            return cls(op(args[0].codes), args[0].scale)
        raise NotImplementedError(f"Scaled does not have {op}")


VIEWS = {torch.ops.aten.detach.default, torch.ops.aten.t.default}


def pair(*shape, **options):
    return Pair(torch.randn(shape), torch.randn(shape), **options)


def opened(value):
    """With each wrapper as its class and its parts, to be compared."""
    if isinstance(value, list | tuple):
        return [opened(part) for part in value]
    if not hasattr(value, "__tensor_flatten__"):
        return value
    names, context = value.__tensor_flatten__()
    return [type(value), tuple(value.shape), context, *(opened(getattr(value, name)) for name in names)]
