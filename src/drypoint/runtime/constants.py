"""Let the entry points of one file share the constants that their code computes at load, such as packed weights."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable, Sequence

from drypoint.ir.plan import HEADER, Plan
from drypoint.runtime.format.code import Code


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def constant_keys(code: Code, names: Sequence[str | None]) -> dict[int, str]:
    """For the word of each constant that setup computes, a key that is equal only where the contents are.

    `names` has the file's name for each input of the graph that is a stored tensor.
    """
    if not code.setup_kernels:
        return {}
    plan, computed = code.plan, set()
    keys = {HEADER + number: _digest(name) for number, name in enumerate(names)}
    keys |= {word: _digest(region) for word, region in plan.constants.items()}
    for step in plan.setup:
        digest, written = code.setup_kernels[step.kernel]
        key = _digest(digest, step.numbers, [(keys.get(word), offset) for word, offset in step.addresses])
        for position in written:
            word = step.addresses[position].word
            keys[word] = _digest(key, position)
            computed.add(word)
    return {word: keys[word] for word in plan.constants if word in computed}


def without_constants(code: Code, words: Collection[int]) -> Plan:
    """The plan, less those constants and the steps of its setup that only they need."""
    if not words:
        return code.plan
    constants = {word: region for word, region in code.plan.constants.items() if word not in words}
    needed, setup = set(constants), []
    for step in reversed(code.plan.setup):
        _, written = code.setup_kernels[step.kernel]
        if any(step.addresses[position].word in needed for position in written):
            setup.append(step)
            needed |= _words(step.addresses) - set(words)
    # A step that stays may also write a constant that exists. That one is then made again, to leave the first alone.
    rewritten = {step.addresses[at].word for step in setup for at in code.setup_kernels[step.kernel][1]} & set(words)
    if rewritten:
        return without_constants(code, set(words) - rewritten)
    return dataclasses.replace(code.plan, setup=setup[::-1], constants=constants)


def _words(addresses: Iterable[tuple[int, object]]) -> set[int]:
    return {word for word, _ in addresses}
