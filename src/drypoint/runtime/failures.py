"""The exception for a run that was abandoned, where there is no Python to run again and raise it."""

from drypoint.ir.plan import Plan


def failure(plan: Plan, status: int) -> Exception:
    """`status` is what `Executable.run` gave."""
    if status < 0:
        return RuntimeError("a size that depends on the data is outside the range that the program allows")
    check = plan.checks[status - 1]
    if not check.error:
        problem = f"the archive has no native code for this input, where {check.message}"
        return RuntimeError(f"{problem}    # {check.location}\n  `drypoint.load` runs it on torch's kernels.")
    kind = IndexError if "index" in check.message and "out of" in check.message else RuntimeError
    return kind(check.message + (f"    # {check.location}" if check.location else ""))
