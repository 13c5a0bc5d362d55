"""`drypoint build`. It needs LLVM, but neither torch nor a C compiler."""

import argparse
import os
from pathlib import Path

from drypoint._files import writing
from drypoint.backend.c_library import build
from drypoint.backend.c_library.objects import write_static_library
from drypoint.cli.terminal import CommandError, Progress, size_text
from drypoint.runtime.format.archive import Archive, naming


def main(options: argparse.Namespace) -> None:
    targets, folder = options.target and ",".join(options.target).split(","), Path(options.output).expanduser()
    with naming(options.archive):
        try:
            built = build(Archive(options.archive), options.name, targets, options.pack, Progress())
        except ValueError as error:
            raise (error if type(error) is not ValueError else CommandError(str(error))) from None
    folder.mkdir(parents=True, exist_ok=True)
    header, library = folder / f"{options.name}.h", folder / f"lib{options.name}.a"
    with writing(header) as text, writing(library) as file:
        write_static_library(file, built.members)
        text.write(built.header.encode())
    print(f"wrote {header} and {library}, {size_text(os.path.getsize(library))}, for {', '.join(built.cpus)}")
