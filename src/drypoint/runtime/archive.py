"""Read and write a `.dry` archive, as docs/archive-format.md specifies it. Nothing here runs what a file holds."""

import contextlib
import hashlib
import io
import json
import mmap
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from drypoint._errors import ArchiveError
from drypoint.ir.graph import Graph, IRError
from drypoint.ir.inputs import InputChecker
from drypoint.ir.interface_data import from_data
from drypoint.ir.signature import (
    ConstantArgument,
    CustomObjArgument,
    Foreign,
    InputKind,
    InputSpec,
    Interface,
    TensorArgument,
)
from drypoint.runtime import documents
from drypoint.runtime.container import MAGIC, Member, read_zip, write_zip
from drypoint.runtime.documents import field
from drypoint.runtime.tensors import Stored, header_of, read_tensors, write_tensors

FORMAT, VERSION = "drypoint", 1
MANIFEST, SUMS, GRAPH = "manifest.json", "SHA256SUMS", "graph.txt"
WEIGHTS, EXAMPLES = "weights.safetensors", "example_inputs.tensors"
MAX_MEMBER, MAX_TOTAL = 64 << 20, 512 << 20  # of everything but tensors
_WORD = re.compile(r"\w{1,40}", re.ASCII)

File = str | os.PathLike[str] | IO[bytes]


class CodeEntry(NamedTuple):
    """The code for one CPU, in the members under `code/<machine>-<cpu>/`. `packed`: there is a build for `pack`."""

    machine: str
    cpu: str
    features: Sequence[str]
    abi: int
    packed: bool

    def member(self, name: str) -> str:
        return f"code/{self}/{name}"

    def __str__(self) -> str:
        return f"{self.machine}-{self.cpu}"


def is_weight(spec: InputSpec) -> bool:
    return spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN) and not isinstance(spec.arg, CustomObjArgument)


def _digest(parts: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def write_archive(
    file: Any,
    interface: Any,
    graph: str,
    tensors: Mapping[str, Mapping[str, Stored]],
    code: Sequence[tuple[CodeEntry, Mapping[str, bytes]]],
) -> None:
    """`interface` is JSON data. `tensors` has those of `WEIGHTS`, and perhaps of `EXAMPLES`."""
    tensor_members = {name: write_tensors(part) for name, part in tensors.items()}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "tensor_headers": {name: _digest(parts[:1]) for name, parts in tensor_members.items()},
        "code": [entry._asdict() for entry, _ in code],
        "interface": interface,
    }
    members = {MANIFEST: [json.dumps(manifest, separators=(",", ":")).encode()], GRAPH: [graph.encode()]}
    members |= {entry.member(name): [data] for entry, files in code for name, data in files.items()}
    members |= tensor_members
    for name, (first, *_) in members.items():  # what could not be read back is not written
        limit = documents.MAX_SIZE if name in (MANIFEST, *tensors) else MAX_MEMBER
        if len(first) > limit:
            raise ArchiveError(f"{name} would need {len(first)} bytes, past the format's limit of {limit >> 20} MiB")
    members[SUMS] = ["".join(f"{_digest(parts)}  {name}\n" for name, parts in members.items()).encode()]
    write_zip(file, members, aligned=WEIGHTS)


def _contents(file: File) -> Any:
    """A path is mapped. A stream is read, since its owner may go on to change it."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            info = os.fstat(stream.fileno())
            if not stat.S_ISREG(info.st_mode) or not info.st_size:
                return _contents(stream)
            _require_zip(stream.read(64))
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"expected a path, or a file opened in binary mode, not a {type(file).__name__}")
    with contextlib.suppress(OSError, AttributeError):
        file.seek(0)
    contents = bytearray()
    while len(contents) < 64 and (chunk := file.read(64)):
        contents += chunk
    _require_zip(contents)
    while chunk := file.read(1 << 24):
        contents += chunk
    return contents


def _require_zip(start: bytes | bytearray) -> None:
    if not start.startswith(MAGIC):
        pointer = start.startswith(b"version https://git-lfs")
        cause = (
            "it is a Git LFS pointer; run `git lfs pull`" if pointer else "it is not a zip" if start else "it is empty"
        )
        raise ArchiveError(f"this is not a Drypoint archive: {cause}")


@contextlib.contextmanager
def naming(file: File) -> Iterator[None]:
    """Put the file's name in an `ArchiveError`."""
    try:
        yield
    except ArchiveError as error:
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        error.args = (f"{name}: {error}",) if isinstance(name, str) else error.args
        raise


class Archive:
    """An open archive. All but the tensors' bytes has been checked against its digest; with `verify`, they too."""

    def __init__(self, file: File, verify: bool = False) -> None:
        self._contents = _contents(file)
        self.members = read_zip(memoryview(self._contents).toreadonly())
        if MANIFEST not in self.members:
            raise ArchiveError(f"this is not a Drypoint archive, or is corrupted: the zip has no {MANIFEST}")
        self.manifest = documents.read_object(self.members[MANIFEST].read(documents.MAX_SIZE), MANIFEST)
        if self.manifest.get("format") != FORMAT:
            raise ArchiveError(f"this is not a Drypoint archive, or is corrupted: {MANIFEST} names another format")
        self.version: int = field(self.manifest, "version", int)
        if not 1 <= self.version <= VERSION:
            advice = ", which is too new; upgrade Drypoint" if self.version > VERSION else ""
            raise ArchiveError(f"this release reads format version {VERSION}, but the file has {self.version}{advice}")
        self._check_digests(verify)
        self.code = [_code_entry(entry) for entry in field(self.manifest, "code", list)]

    def _check_digests(self, verify: bool) -> None:
        lines = self._member(SUMS).read(1 << 20).decode("ascii", "replace").splitlines()
        digests = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        self.members = {name: self._member(name) for name in digests}  # what has no digest is not there
        for name in (MANIFEST, GRAPH, WEIGHTS):
            self._member(name)
        if sum(member.size for name, member in self.members.items() if name not in (WEIGHTS, EXAMPLES)) > MAX_TOTAL:
            raise ArchiveError(f"the graph and the code are past the limit of {MAX_TOTAL >> 20} MiB")
        headers = field(self.manifest, "tensor_headers", dict)
        for name, member in self.members.items():
            if name not in (WEIGHTS, EXAMPLES):
                sound = _digest([member.read(MAX_MEMBER)]) == digests[name]
            elif member.compressed:
                raise ArchiveError(f"{name} is compressed, so it cannot be mapped; zip it again with `zip -0`")
            else:
                sound = _digest([header_of(member.stored, name)]) == headers.get(name)
                sound = sound and (not verify or _digest([member.stored]) == digests[name])
            if not sound:
                raise ArchiveError(f"{name!a} is corrupted: its checksum does not match")

    def _member(self, name: str) -> Member:
        if name not in self.members:
            raise ArchiveError(f"the archive is corrupted: {name[:80]!a} is missing, or has no checksum")
        return self.members[name]

    def read(self, name: str) -> bytes:
        return self._member(name).read(MAX_MEMBER)

    def interface(self, revive: Callable[[Foreign], Any] = lambda value: value) -> Interface:
        with _as_archive_error(MANIFEST):
            return from_data(self.manifest.get("interface"), revive)

    def graph(self, interface: Interface) -> Graph:
        """Parsed, verified, and checked against `interface`."""
        from drypoint.ir.parser import parse_graph  # running stored code needs no graph

        with _as_archive_error(GRAPH):
            graph = parse_graph(self.read(GRAPH).decode())
            interface.verify(graph)
            InputChecker(graph, interface)
        return graph

    def weights(self, graph: Graph, interface: Interface) -> dict[str, Stored]:
        """By target, each with the type of its input of `graph`. They are read-only views of the file."""
        found, weights = read_tensors(self.members[WEIGHTS].stored, WEIGHTS), {}
        for spec, port in zip(interface.signature.ports, graph.inputs):
            if is_weight(spec):
                name = str(spec.target)
                if name not in found or found[name].as_type(port.value.dtype)[:2] != port.value.type:
                    raise ArchiveError(f"{WEIGHTS} does not have {name[:80]!a} as {port.value.type}")
                weights[name] = found[name].as_type(port.value.dtype)
        return weights

    def examples(self, interface: Interface) -> list[Any] | None:
        """For each of the user's inputs, its constant value or a `Stored` tensor."""
        if EXAMPLES not in self.members:
            return None
        found, leaves = read_tensors(self.members[EXAMPLES].stored, EXAMPLES), []
        for number, arg in enumerate(spec.arg for spec in interface.user_inputs):
            stored = found.get(str(number))
            if isinstance(arg, ConstantArgument):
                leaves.append(arg.value)
            elif stored is None or (stored.shape and not isinstance(arg, TensorArgument)):
                raise ArchiveError(f"{EXAMPLES} does not have input {number}")
            else:
                leaves.append(stored)
        return leaves

    def release_pages(self) -> None:
        """What has been read so far no longer counts as this process's memory, until it is read again."""
        if isinstance(self._contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._contents.madvise(mmap.MADV_DONTNEED)


def _code_entry(entry: Any) -> CodeEntry:
    machine, cpu, features = field(entry, "machine", str), field(entry, "cpu", str), field(entry, "features", list, str)
    if not _WORD.fullmatch(machine) or not _WORD.fullmatch(cpu):
        raise ArchiveError(f"{MANIFEST} names a CPU with more than letters and digits")
    return CodeEntry(machine, cpu, features, field(entry, "abi", int), field(entry, "packed", bool))


@contextlib.contextmanager
def _as_archive_error(name: str) -> Iterator[None]:
    try:
        yield
    except (IRError, UnicodeDecodeError, RecursionError) as error:
        raise ArchiveError(f"{name} is not valid: {str(error)[:400]}") from None
