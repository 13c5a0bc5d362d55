"""Find the model that `drypoint export` is asked for."""

import difflib
import importlib
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch

from drypoint.cli.input_specs import TensorSpec
from drypoint.cli.terminal import CommandError


def find_model(name: str, hf_class: str | None, hf_dtype: str, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model, and the example inputs that came with it: a tuple, a dict or None."""
    drive, rest = os.path.splitdrive(name)  # on Windows, the first colon may be that of "C:"
    place, colon, attribute = rest.partition(":")
    place = drive + place
    if not (place and colon and attribute):
        forms = "package.module:factory, file.py:factory, FILE.pt2 or hf:NAME"
        raise CommandError(f"{name!r} does not name a model; write {forms}")
    if place == "hf":
        return _pretrained(attribute, hf_class, getattr(torch, hf_dtype), inputs), None
    folder, module = os.path.split(place.removesuffix(".py")) if place.endswith(".py") else ("", place)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, ValueError) as error:
        raise CommandError(f"{name} cannot be imported: {error}") from None
    made = found() if callable(found) and not isinstance(found, torch.nn.Module) else found
    model, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not callable(model):
        raise CommandError(
            f"{name} gave a {type(model).__name__}, not a module, a function, or a pair of one and its inputs"
        )
    return model, (examples,) if isinstance(examples, torch.Tensor) else examples


def _pretrained(name: str, class_name: str | None, dtype: torch.dtype, inputs: Mapping[str, Any]) -> Any:
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        raise CommandError("hf: models need transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_guess = not class_name and not config.architectures
    class_name = class_name or (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, class_name):
        advice = "name one that it has with --hf-class, or make the model in a factory"
        raise CommandError(f"transformers has no class {class_name}, and a model's own code is never run; {advice}")
    if hasattr(config, "use_cache"):
        config.use_cache = False  # a cache among the results would be of no use without one among the inputs
    model, loading = getattr(transformers, class_name).from_pretrained(
        name,
        config=config,
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are named below
    )
    built = type(model).__name__
    if random := {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}:
        problem = f"the checkpoint lacks weights of {built}, or has other shapes for them, so they would be random"
        raise CommandError(f"{problem}: {_listed(random)}; choose another --hf-class, or make the model in a factory")
    if unused := loading["unexpected_keys"]:
        problem = f"{built} leaves out weights of the checkpoint: {_listed(unused)}"
        if is_guess:
            raise CommandError(f"the checkpoint names no class, and {problem}; name the class with --hf-class")
        warnings.warn(problem, stacklevel=1)
    _require_known_inputs(transformers, model, inputs)
    return model.eval()


def _listed(names: Collection[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + rest


def _require_known_inputs(transformers: Any, model: Any, inputs: Mapping[str, Any]) -> None:
    """Refuse a name that a Hugging Face model would take in `**kwargs` and ignore, or take for another input."""
    inner = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    known = {name for module in inner for name in declared_names(module)}
    known |= transformers.utils.TransformersKwargs.__annotations__.keys()
    found = inspect.signature(model.forward).parameters
    required = [name for name in parameters(model) if found[name].default is inspect.Parameter.empty]
    by_position = bool(arguments(model, dict(inputs))[0])
    for position, (name, spec) in enumerate(inputs.items()):
        is_setting = not isinstance(spec, TensorSpec) and hasattr(model.config, name)
        if name not in known and not is_setting and not (by_position and position < len(required)):
            raise unknown_input(name, declared_names(model))


def unknown_input(name: str, known: list[str]) -> CommandError:
    """The error for an input that the model does not read."""
    alike = difflib.get_close_matches(name, known, 1)
    advice = f"did you mean {alike[0]}?" if alike else f"its parameters are ({', '.join(known)})"
    return CommandError(f"the model reads no input named {name}; {advice}")


def declared_names(model: Any) -> list[str]:
    """The names of the parameters, but for `*args` and `**kwargs`."""
    found = inspect.signature(getattr(model, "forward", model)).parameters.values()
    return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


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
            raise CommandError(
                f"the model takes ({', '.join(parameters(model))}), so {misplaced[0]} is out of place"
            ) from None
        return tuple(inputs.values()), {}
    return (), inputs
