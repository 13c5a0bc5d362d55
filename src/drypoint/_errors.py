"""The exceptions that users see."""

import enum
import linecache


class Category(enum.StrEnum):
    """The kind of cause behind a graph break or a `CaptureError`. Users see these names, so they are stable."""

    ALIASING = "aliasing"
    AUTOGRAD = "autograd"
    CACHE = "cache"
    CALLBACK = "callback"
    DEVICE = "device"
    DISABLED = "disabled"
    FAKE_KERNEL = "fake-kernel"
    HOOK = "hook"
    ITERATOR = "iterator"
    LAYOUT = "layout"
    LAZY_MODULE = "lazy-module"
    LOCK = "lock"
    MODE = "mode"
    NATIVE_CALL = "native-call"
    NUMPY = "numpy"
    OPAQUE_REFERENCE = "opaque-reference"
    RAISES = "raises"
    RANDOM = "random"
    RAW_MEMORY = "raw-memory"
    RESIZE = "resize"
    SHARED_STATE = "shared-state"
    STRICT = "strict"
    TENSOR_SUBCLASS = "tensor-subclass"
    THREADS = "threads"
    TOO_LONG = "too-long"
    TOO_MANY_RECORDINGS = "too-many-recordings"
    UNSUPPORTED = "unsupported"
    # Only an export has these.
    CHANGING_STATE = "changing-state"
    DATA_DEPENDENT = "data-dependent"
    DYNAMIC_SHAPES = "dynamic-shapes"
    MODULE_SIGNATURE = "module-signature"
    NESTED_BRANCH = "nested-branch"
    RESTRICTED_DIM = "restricted-dim"
    TOO_MANY_PATHS = "too-many-paths"
    UNBOUNDED_LOOP = "unbounded-loop"
    UNEQUAL_BRANCHES = "unequal-branches"
    UNKNOWN_SHAPE = "unknown-shape"


class CaptureError(RuntimeError):
    """A call could not be recorded whole, for `export` or under `fullgraph=True`."""

    __module__ = "drypoint"

    def __init__(self, category: Category, problem: str, file: str = "", line: int = 0, hint: str = "") -> None:
        super().__init__(str(category), problem, file, line, hint)

    def __str__(self) -> str:
        category, problem, file, line, hint = self.args
        place = f"\n  {file}:{line}    {linecache.getline(file, line).strip()}" if file else ""
        return f"[{category}] {problem}{place}\n  Fix: {hint}"


class ConstraintError(CaptureError, ValueError):
    """The sizes declared in `dynamic_shapes` do not fit the example, or the code."""

    __module__ = "drypoint"


class InputError(ValueError, RuntimeError):
    """An exported program was called with arguments that it was not exported for."""

    __module__ = "drypoint"


class VerificationError(RuntimeError):
    """A program breaks a rule of the IR, or its signature does not describe its graph."""

    __module__ = "drypoint"


class ArchiveError(ValueError):
    """A file is not a sound archive, or not one that this version can open."""

    __module__ = "drypoint"
