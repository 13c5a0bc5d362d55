"""Read and write a `.dry` archive, as docs/archive-format.md specifies it. Nothing here runs what a file holds."""

import contextlib
import functools
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drypoint._errors import ArchiveError
from drypoint.ir.graph import Graph, IRError
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.signature import (
    ConstantArgument,
    CustomObjArgument,
    Foreign,
    InputKind,
    InputSpec,
    Interface,
    TensorArgument,
)
from drypoint.runtime.format import bounded_json
from drypoint.runtime.format.bounded_json import field
from drypoint.runtime.format.contents import BLOCK, File, contents_of, for_each_block, private_memory
from drypoint.runtime.format.interface import from_data
from drypoint.runtime.format.safetensors import Stored, header_of, read_tensors, write_tensors
from drypoint.runtime.format.zip import MAX_MEMBERS, Member, read_zip, write_zip
from drypoint.system.memory import drop_pages

FORMAT, VERSION = "drypoint", 2
MANIFEST, SUMS, GRAPH = "manifest.json", "SHA256SUMS", "graph.txt"
WEIGHTS, EXAMPLES = "weights.safetensors", "example_inputs.tensors"
EXTRA = "extra/"  # the folder of the files that travel with a program
SOLE_ENTRY = "forward"  # the name of the one entry point of version 1
MAX_MEMBER, MAX_TOTAL = 64 << 20, 512 << 20  # of everything but tensors
_TENSOR_MEMBER = re.compile(rf"{re.escape(WEIGHTS)}|(entries/\d+/)?{re.escape(EXAMPLES)}")
_WORD = re.compile(r"\w{1,40}", re.ASCII)


class CodeEntry(NamedTuple):
    """The code for one CPU, in the members under `code/<machine>-<cpu>/`.

    `packed` says that there is a build for `pack`. `abi` and `revision` are those of the release that generated it.
    """

    machine: str
    cpu: str
    features: Sequence[str]
    abi: int
    packed: bool
    revision: int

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


def _block_sums(parts: Sequence[Any]) -> list[int]:
    """The CRC-32 of each `BLOCK` of the parts, taken as one run of bytes."""
    sums, room = list[int](), 0
    for part in parts:
        rest = memoryview(part)
        while rest:
            if not room:
                sums.append(0)
                room = BLOCK
            piece, rest = rest[:room], rest[room:]
            sums[-1], room = zlib.crc32(piece, sums[-1]), room - len(piece)
    return sums


class SavedEntry(NamedTuple):
    """What is written of one entry point. `interface` is JSON data.

    `tensors` gives the stored tensor for each of its targets. The one program of a version 1 file has no `name`.
    """

    name: str | None
    interface: Any
    graph: str
    tensors: Mapping[str, str]
    examples: Mapping[str, Stored] | None
    code: Sequence[tuple[CodeEntry, Mapping[str, bytes]]]


def _folder(number: int) -> str:
    return f"entries/{number}/"


def write_archive(
    file: Any, entries: Sequence[SavedEntry], weights: Mapping[str, Stored], extra_files: Mapping[str, bytes]
) -> None:
    """Write the lowest version that can hold the entry points."""
    is_named = entries[0].name is not None
    tensor_members, programs, described = {WEIGHTS: write_tensors(weights)}, dict[str, list[Any]](), []
    for number, entry in enumerate(entries):
        folder = _folder(number) if is_named else ""
        programs[folder + GRAPH] = [entry.graph.encode()]
        programs |= {folder + cpu.member(name): [data] for cpu, files in entry.code for name, data in files.items()}
        if entry.examples is not None:
            tensor_members[folder + EXAMPLES] = write_tensors(entry.examples)
        described.append({"code": [cpu._asdict() for cpu, _ in entry.code], "interface": entry.interface})
    digests = {name: _digest(parts) for name, parts in tensor_members.items()}
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": 2 if is_named else 1,
        "tensor_headers": {name: _digest(parts[:1]) for name, parts in tensor_members.items()},
        "tensor_blocks": {digests[name]: _block_sums(parts) for name, parts in tensor_members.items()},
    }
    if is_named:
        manifest["entries"] = [{"name": x.name, "tensors": x.tensors, **rest} for x, rest in zip(entries, described)]
    else:
        manifest |= described[0]
    members = {MANIFEST: [json.dumps(manifest, separators=(",", ":")).encode()], **programs}
    members |= {EXTRA + name: [data] for name, data in sorted(extra_files.items())}
    if (
        len(members) + len(tensor_members) >= MAX_MEMBERS
        or sum(len(parts[0]) for parts in members.values()) > MAX_TOTAL
    ):
        limits = f"{MAX_MEMBERS} members and {MAX_TOTAL >> 20} MiB"
        raise ArchiveError(f"the graphs, the code and the extra files are past the format's limits of {limits}")
    members |= tensor_members
    for name, (first, *_) in members.items():  # what could not be read back is not written
        limit = bounded_json.MAX_SIZE if name in (MANIFEST, *tensor_members) else MAX_MEMBER
        if len(first) > limit:
            raise ArchiveError(f"{name} would need {len(first)} bytes, past the format's limit of {limit >> 20} MiB")
    lines = [f"{digests.get(name) or _digest(parts)}  {name}\n" for name, parts in members.items()]
    members[SUMS] = ["".join(lines).encode()]
    write_zip(file, members, aligned=WEIGHTS)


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
    """An open archive, checked against its checksums.

    By default it is a private copy of the file. If it is `mapped`, the tensors' bytes are checked only with `verify`.
    With `open_files`, the file stays open until that closes, and a weight may be read only after `fetch_weights`.
    """

    def __init__(
        self, file: File, *, mapped: bool = False, verify: bool = False, open_files: contextlib.ExitStack | None = None
    ) -> None:
        with contextlib.ExitStack() as own:
            self._contents, self._is_shared, self._fetch = (open_files or own).enter_context(contents_of(file, mapped))
            self._weights_memory = self._contents
            self._unfetched: list[int] | None = None  # the CRC-32 of each block of the weights, until they are read
            self.members = _beside_manifest(read_zip(memoryview(self._contents).toreadonly(), self._fetch))
            self._read_manifest()
            self._check_digests(verify, defers=open_files is not None and not verify and not self._is_shared)

    def _read_manifest(self) -> None:
        if MANIFEST not in self.members:
            raise ArchiveError(f"this is not a Drypoint archive, or is corrupted: the zip has no {MANIFEST}")
        self.manifest = bounded_json.read_object(self._fetched(MANIFEST).read(bounded_json.MAX_SIZE), MANIFEST)
        if self.manifest.get("format") != FORMAT:
            raise ArchiveError(f"this is not a Drypoint archive, or is corrupted: {MANIFEST} names another format")
        self.version: int = field(self.manifest, "version", int)
        if not 1 <= self.version <= VERSION:
            advice = ", which is too new; upgrade Drypoint" if self.version > VERSION else ""
            raise ArchiveError(f"this release reads formats 1 to {VERSION}, but the file has {self.version}{advice}")
        self.is_named = self.version > 1  # whether it was saved from a dict of programs

    def entry_points(self) -> dict[str, "EntryPoint"]:
        if not self.is_named:
            return {SOLE_ENTRY: EntryPoint(self, self.manifest, "")}
        listed = field(self.manifest, "entries", list, dict)
        entries = {field(x, "name", str): EntryPoint(self, x, _folder(number)) for number, x in enumerate(listed)}
        if not entries or len(entries) != len(listed):
            raise ArchiveError(f"{MANIFEST} lists no entry point, or one twice")
        return entries

    def _fetched(self, name: str) -> Member:
        member = self._member(name)
        self._fetch(member.start, len(member.stored))
        return member

    def _check_digests(self, verify: bool, defers: bool) -> None:
        lines = self._fetched(SUMS).read(1 << 20).decode("ascii", "replace").splitlines()
        digests = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        self.members = {name: self._member(name) for name in digests}  # what has no digest is not there
        for name in (MANIFEST, WEIGHTS):
            self._member(name)
        with_tensors = set(filter(_TENSOR_MEMBER.fullmatch, self.members))
        if sum(member.size for name, member in self.members.items() if name not in with_tensors) > MAX_TOTAL:
            raise ArchiveError(f"the graph and the code are past the limit of {MAX_TOTAL >> 20} MiB")
        headers = field(self.manifest, "tensor_headers", dict)
        for name, member in self.members.items():
            block_sums = self._block_sums(digests[name])
            if name not in with_tensors:
                sound = (
                    _digest([(member if name == MANIFEST else self._fetched(name)).read(MAX_MEMBER)]) == digests[name]
                )
            elif name == WEIGHTS and defers and block_sums and not member.compressed:
                self._fetch(member.start, min(member.size, 8))
                self._fetch(member.start, len(header_of(member.stored, name)))
                self._unfetched = block_sums
                sound = _digest([header_of(member.stored, name)]) == headers.get(name)
            else:
                self._fetched(name)
                data = self._inflate(member) if member.compressed else member.stored
                self.members[name] = Member(name, data, member.size, compressed=False)
                sound = _digest([header_of(data, name)]) == headers.get(name)
                if verify:
                    sound = sound and _digest([data]) == digests[name]
                elif member.compressed or not self._is_shared:
                    sound = sound and self._matches(data, digests[name])
            if not sound:
                raise ArchiveError(f"{name!a} is corrupted: its checksum does not match")

    def _block_sums(self, digest: str) -> list[int] | None:
        """The CRC-32 of each block of what has this SHA-256, if the manifest has them."""
        blocks = self.manifest.get("tensor_blocks")
        return blocks[digest] if isinstance(blocks, dict) and isinstance(blocks.get(digest), list) else None

    def _matches(self, data: memoryview, digest: str) -> bool:
        """Whether `data` is what has this SHA-256. CRC-32s tell much sooner."""
        if (sums := self._block_sums(digest)) is not None:
            return for_each_block(len(data), lambda block: zlib.crc32(data[block])) == sums
        return _digest([data]) == digest

    def fetch_weights(self, wanted: Iterable[Stored]) -> None:
        """Read and check the blocks in which these weights lie, unless all have been read. Call it once."""
        if (sums := self._unfetched) is None:
            return
        member, needed = self.members[WEIGHTS], set[int]()
        for weight in wanted:
            start = self._offset(weight) - member.start
            needed.update(range(start // BLOCK, -(-(start + len(weight.data)) // BLOCK)))

        def is_sound(block: slice) -> bool:
            if (number := block.start // BLOCK) not in needed:
                return True
            self._fetch(member.start + block.start, len(member.stored[block]))
            return sums[number : number + 1] == [zlib.crc32(member.stored[block])]

        if not all(for_each_block(member.size, is_sound)):
            raise ArchiveError(f"{WEIGHTS!a} is corrupted: its checksum does not match")

    def _inflate(self, member: Member) -> memoryview:
        """The contents of a deflated member with tensors. No more is inflated than its header accounts for."""
        memory = private_memory(member.size)
        data, is_plausible = memoryview(memory)[: member.size].toreadonly(), False
        for piece in member.pieces():
            memory.write(piece)
            if not is_plausible and memory.tell() >= 8 + bounded_json.MAX_SIZE:
                read_tensors(data, member.name)
                is_plausible = True
        if member.name == WEIGHTS:
            self._weights_memory = memory
        return data

    def _member(self, name: str) -> Member:
        if name not in self.members:
            raise ArchiveError(f"the archive is corrupted: {name[:80]!a} is missing, or has no checksum")
        return self.members[name]

    def read(self, name: str) -> bytes:
        return self._member(name).read(MAX_MEMBER)

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        """The weights of all entry points, by their names in the file. They are read-only views of the archive."""
        return read_tensors(self.members[WEIGHTS].stored, WEIGHTS)

    def extra_files(self) -> dict[str, bytes]:
        return {name.removeprefix(EXTRA): self.read(name) for name in self.members if name.startswith(EXTRA)}

    @property
    def can_discard(self) -> bool:
        """Whether `discard` frees anything. It does not in what was read from a stream."""
        return not isinstance(self._weights_memory, bytearray)

    def release_pages(self) -> None:
        """What has been read of a mapped file no longer counts as this process's memory, until it is read again."""
        if self._is_shared:
            drop_pages(self._contents, 0, len(self._contents))

    def discard(self, weight: Stored) -> None:
        """Give back the memory of a weight that will not be read again."""
        drop_pages(self._weights_memory, self._offset(weight), self._offset(weight) + len(weight.data))

    def _offset(self, weight: Stored) -> int:
        return weight.data.ctypes.data - np.frombuffer(self._weights_memory, np.uint8).ctypes.data


class EntryPoint:
    """One program of an archive: its part of the manifest, and the members in its folder."""

    def __init__(self, archive: Archive, described: dict[str, Any], folder: str) -> None:
        self._archive, self._described, self._folder = archive, described, folder
        self._names = field(described, "tensors", dict) if folder else None
        self.code = [_code_entry(entry) for entry in field(described, "code", list)]
        archive._member(folder + GRAPH)

    def read(self, name: str) -> bytes:
        return self._archive.read(self._folder + name)

    def stored_name(self, target: str) -> str:
        """The name of a weight in the file. Entry points that share a tensor may each call it something else."""
        return target if self._names is None else field(self._names, target, str)

    def interface(self, revive: Callable[[Foreign], Any] = lambda value: value) -> Interface:
        with _as_archive_error(MANIFEST):
            return from_data(self._described.get("interface"), revive)

    def graph(self, interface: Interface) -> Graph:
        """Parsed, verified, and checked against `interface`."""
        from drypoint.ir.parser import parse_graph  # running stored code needs no graph

        with _as_archive_error(GRAPH):
            graph = parse_graph(self.read(GRAPH).decode())
            interface.verify(graph)
            InputChecker(graph, interface)
        return graph

    def weights(self, graph: Graph, interface: Interface) -> dict[str, Stored]:
        """By target, each with the type of its input of `graph`. They are read-only views of the archive."""
        found, weights = self._archive.tensors, {}
        for spec, port in zip(interface.signature.ports, graph.inputs):
            if is_weight(spec):
                name = self.stored_name(str(spec.target))
                if name not in found or found[name].as_type(port.value.dtype)[:2] != port.value.type:
                    raise ArchiveError(f"{WEIGHTS} does not have {name[:80]!a} as {port.value.type}")
                weights[str(spec.target)] = found[name].as_type(port.value.dtype)
        return weights

    def examples(self, interface: Interface) -> list[Any] | None:
        """For each of the user's inputs, its constant value or a `Stored` tensor."""
        if (member := self._archive.members.get(self._folder + EXAMPLES)) is None:
            return None
        found, leaves = read_tensors(member.stored, EXAMPLES), []
        for number, arg in enumerate(spec.arg for spec in interface.user_inputs):
            stored = found.get(str(number))
            if isinstance(arg, ConstantArgument):
                leaves.append(arg.value)
            elif stored is None or (stored.shape and not isinstance(arg, TensorArgument)):
                raise ArchiveError(f"{EXAMPLES} does not have input {number}")
            else:
                leaves.append(stored)
        return leaves


def _beside_manifest(members: dict[str, Member]) -> dict[str, Member]:
    """The members by their names from the manifest's folder. Zipping a folder puts its name before theirs."""
    folders = [name.removesuffix(MANIFEST) for name in members if name.endswith(f"/{MANIFEST}")]
    if MANIFEST in members or len(folders) != 1:
        return members
    inside = {name.removeprefix(folders[0]): member for name, member in members.items() if name.startswith(folders[0])}
    return {name: member._replace(name=name) for name, member in inside.items()}


def _code_entry(entry: Any) -> CodeEntry:
    machine, cpu, features = field(entry, "machine", str), field(entry, "cpu", str), field(entry, "features", list, str)
    if not _WORD.fullmatch(machine) or not _WORD.fullmatch(cpu):
        raise ArchiveError(f"{MANIFEST} names a CPU with more than letters and digits")
    revision = field(entry, "revision", int) if "revision" in entry else 0
    return CodeEntry(machine, cpu, features, field(entry, "abi", int), field(entry, "packed", bool), revision)


@contextlib.contextmanager
def _as_archive_error(name: str) -> Iterator[None]:
    try:
        yield
    except (IRError, UnicodeDecodeError, RecursionError) as error:
        raise ArchiveError(f"{name} is not valid: {str(error)[:400]}") from None
