"""Find the model that `drypoint export` is asked for."""

import importlib
import inspect
import os
import pkgutil
import sys
from typing import Any

import torch

from drypoint.cli.terminal import Failure


def find_model(name: str, hf_class: str | None, hf_dtype: str) -> tuple[Any, Any]:
    """The model, and the example inputs that came with it: a tuple, a dict or None."""
    place, colon, attribute = name.partition(":")
    if not (place and colon and attribute):
        raise Failure(f"{name!r} does not name a model; write package.module:factory, file.py:factory or hf:NAME")
    if place == "hf":
        return _pretrained(attribute, hf_class, getattr(torch, hf_dtype)), None
    folder, module = os.path.split(place.removesuffix(".py")) if place.endswith(".py") else ("", place)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, ValueError) as error:
        raise Failure(f"{name} cannot be imported: {error}") from None
    made = found() if callable(found) and not isinstance(found, torch.nn.Module) else found
    model, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not callable(model):
        raise Failure(
            f"{name} gave a {type(model).__name__}, not a module, a function, or a pair of one and its inputs"
        )
    return model, (examples,) if isinstance(examples, torch.Tensor) else examples


def _pretrained(name: str, class_name: str | None, dtype: torch.dtype) -> Any:
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        raise Failure("hf: models need transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if class_name and not hasattr(transformers, class_name):
        raise Failure(f"--hf-class: transformers has no {class_name}")
    if hasattr(config, "use_cache"):
        config.use_cache = False  # a cache among the results would be of no use without one among the inputs
    cls = getattr(transformers, class_name or (config.architectures or [""])[0], transformers.AutoModel)
    return cls.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False).eval()


def parameters(model: Any) -> list[str]:
    """The names that can be given by position."""
    found = inspect.signature(getattr(model, "forward", model)).parameters.values()
    return [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def arguments(model: Any, inputs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """By keyword if the model takes those names, and else by position."""
    try:
        inspect.signature(getattr(model, "forward", model)).bind(**inputs)
    except TypeError:
        if misplaced := [n for n, own in zip(inputs, parameters(model)) if n != own and n in parameters(model)]:
            raise Failure(
                f"the model takes ({', '.join(parameters(model))}), so {misplaced[0]} is out of place"
            ) from None
        return tuple(inputs.values()), {}
    return (), inputs
