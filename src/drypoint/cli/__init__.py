"""Private. The `drypoint` command. Each subcommand is a module, which is imported only if it is run."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from drypoint.cli.terminal import CommandError, one_line, say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"drypoint: error: {one_line(message)} (see `{self.prog} --help`)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", help="package.module:factory, file.py:factory, FILE.pt2, or hf:NAME for a Hugging Face model or folder"
    )
    add("inputs", nargs="*", metavar="INPUT", help="such as input_ids=i64[batch,seq] or use_cache=False")
    add("-i", "--input", action="append", default=[], help="the same, as an option")
    add("-o", "--output", default="model.dry", metavar="FILE", help="default: %(default)s")
    add("--task", choices=["embed", "generate"], help="for hf:NAME, a file that embeds sentences or generates tokens")
    add("--max-length", type=_positive, metavar="N", help="the most tokens in a prompt and its answer; default: 2048")
    add("--dim", action="append", default=[], metavar="NAME=MIN:MAX", help="default: the range that the code allows")
    add("--example", action="append", default=[], metavar="FILE", help="values for the inputs, as for `run`")
    add("--target", action="append", metavar="NAME", help="such as avx2, aarch64, windows, linux-avx2; may be repeated")
    add("--precision", action="append", metavar="[PATH=]NAME", help="int16, int8, int4 or float; may be repeated")
    add("--tolerance", type=float, help="default: 1e-4, 3e-2 with half floats, or the precision's own")
    add("--hf-class", metavar="CLASS", help="such as AutoModel; default: the class that the checkpoint names")
    add("--hf-dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default: %(default)s")


def _inspect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive")
    add("--graph", action="store_true", help="print the graph too")
    add("--json", action="store_true", help="print JSON")
    add("--html", nargs="?", const="-", metavar="FILE", help="write one self-contained page; default: print it")
    add("--verify", action="store_true", help="check the weights' checksum too")


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive")
    add("inputs", nargs="*", metavar="INPUT", help="FILE.npz, FILE.safetensors, [NAME=]FILE.npy or NAME=NUMBER")
    add("-i", "--input", action="append", default=[], help="the same, as an option")
    add("-o", "--output", metavar="FILE", help=".npy, .npz or .safetensors; default: print the results")
    add("--entry", metavar="NAME", help="the entry point to run, if the file has several")
    add("--bench", action="store_true", help="time the call and its kernels; with no inputs, on the file's examples")
    add("--threads", type=_positive, metavar="N")
    add("--pack", action="store_true", help="copy the weights into a faster layout")
    add("--mmap", action="store_true", help="read the weights in place from the file, with no copy and no check")
    add("--verify", action="store_true", help="check the weights against their SHA-256, with --mmap too")
    add("--rebuild", action="store_true", help="ignore the file's machine code, and compile its graph")


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive")
    add("prompt", help="text, or the path of a WAV file for a model that takes sound")
    add("-n", "--max-new-tokens", type=_positive, metavar="N", help="default: until the answer ends")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest tokens; default: the checkpoint's")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens whose chances add up to P")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--threads", type=_positive, metavar="N")
    add("--pack", action="store_true", help="copy the weights into a faster layout")
    add("--mmap", action="store_true", help="read the weights in place from the file, with no copy and no check")


def _build(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("archive")
    add("--name", default="net", help="starts the name of each file and function; default: %(default)s")
    add("-o", "--output", default=".", metavar="DIR", help="default: the current folder")
    add("--target", action="append", metavar="CPU", help="as for `export`; default: the archive's; may be repeated")
    add("--pack", action="store_true", help="let each handle copy the weights into a faster layout")


_COMMANDS = {
    "export": (_export, "Export a model to an archive, after checking it against eager PyTorch."),
    "inspect": (_inspect, "Describe an archive. Nothing in it is run."),
    "run": (_run, "Run an archive on arrays in files. This runs the archive's machine code."),
    "generate": (_generate, "Stream the answer to a prompt, from an archive made with --task generate."),
    "build": (_build, "Make a C header and a static library of an archive, with no C compiler."),
    "demo": (lambda parser: None, "Compile a small transformer, save it, and run it without torch."),
}


def _parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    parser = _Parser(prog="drypoint", description="Export PyTorch models to single files, and run those without it.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (declare, summary) in _COMMANDS.items():
        declare(commands.add_parser(name, help=summary, description=summary))
    if arguments and arguments[0] in _COMMANDS:  # only a parser without subcommands takes options among its inputs
        return arguments[0], commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    if parser.parse_args(arguments).version:
        from importlib import metadata

        print(f"drypoint {metadata.version(metadata.packages_distributions()['drypoint'][0])}")
        parser.exit()
    parser.error(f"choose a command: {', '.join(_COMMANDS)}")


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status. With `DRYPOINT_TRACEBACK=1`, an error is raised instead of being put in one line."""
    command, options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"drypoint: warning: {one_line(str(message))}")
            importlib.import_module(f"drypoint.cli.{command}").main(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return 141
    except Exception as error:
        if os.environ.get("DRYPOINT_TRACEBACK", "0") not in ("", "0"):
            raise
        say(f"drypoint: error: {one_line(_explained(command, error))}")
        return 1
    return 0


def _explained(command: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in ("torch", "drypoint"):
        return f"`drypoint {command}` needs PyTorch and the full drypoint package, not only drypoint-runtime"
    if isinstance(error, ModuleNotFoundError) and error.name == "llvmlite":
        return f"`drypoint {command}` needs llvmlite: pip install llvmlite"
    ours = isinstance(error, CommandError) or type(error).__module__ == "drypoint"
    return str(error) if ours else f"{type(error).__name__}: {error}"
