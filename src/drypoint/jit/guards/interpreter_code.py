"""The LLVM text of the native entry: a loop that follows a table, as `instructions` describes it."""

from collections.abc import Callable, Iterator
from typing import Any

from drypoint.codegen.llvm.builder import Function, Index, Int, Module, Pointer, Reg
from drypoint.codegen.llvm.pointwise import emit_pointwise
from drypoint.codegen.targets import TARGETS
from drypoint.ir import plan
from drypoint.ir.dtypes import DType
from drypoint.jit.guards import instructions as words
from drypoint.jit.guards.instructions import Opcode

_EQUALS = 2  # Py_EQ


class _GuardInterpreter:
    """Each op is a method, which writes a block that ends in `give`, `verdict` or `leave`."""

    def __init__(self, module: Module) -> None:
        self.k = k = Function(module, words.ENTRY, "ptr %self, ptr %roots, i64 %given", "ptr")
        self.edges: dict[str, list[str]] = {"push": [], "judge": [], "exit": []}
        self.result, self.sizes, self.strides, self.few_registers = (
            Pointer(k, k.emit(f"alloca i64, i32 {count}"), DType.i64)
            for count in (1, words.MAX_RANK, words.MAX_RANK, words.FEW_REGISTERS)
        )
        self.table = self.pointer("PyByteArray_AsString", self.pointer("PyTuple_GetItem", "ptr %self", 0))
        self.pc, self.count = Pointer(k, "%pc", DType.i64), Int(k, "%count")
        self.registers = self._enter()
        self._dispatch()
        for op in Opcode:
            self.label(op.name)
            getattr(self, f"_{op.name.lower()}")()
        self._join()

    # Calls of C

    def c(self, result: str, name: str, *arguments: Any) -> str:
        types = ", ".join("i64" if isinstance(x, int | Int) else str(x).split()[0] for x in arguments)
        self.k.module.declarations[f"declare {result} @{name}({types})"] = None
        return self.k.call(result, name, *arguments)

    def pointer(self, name: str, *arguments: Any) -> Pointer:
        return Pointer(self.k, self.c("ptr", name, *arguments), DType.i64)

    def integer(self, name: str, *arguments: Any) -> Int:
        return Int(self.k, self.c("i64", name, *arguments))

    def small(self, name: str, *arguments: Any) -> Int:
        return Int(self.k, self.k.emit(f"sext i32 {self.c('i32', name, *arguments)} to i64"))

    def number(self, item: Pointer) -> Int:
        """-1, with an exception set, unless it is an int that fits."""
        return self.integer("PyLong_AsSsize_t", item)

    def address(self, item: Pointer) -> Int:
        return Int(self.k, self.k.emit(f"ptrtoint {item} to i64"))

    def narrow(self, number: Index) -> Reg:
        return self.k.scalar(number).convert("trunc", DType.i32)

    # Control

    def label(self, name: str) -> None:
        self.k.do(f"{name}:")
        self.k.block = name

    def unless(self, condition: Reg, target: str) -> None:
        following = f"next{len(self.k.lines)}"
        self.k.do(f"br {condition}, label %{following}, label %{target}")
        self.label(following)

    def _to(self, target: str, value: str) -> None:
        self.edges[target].append(f"[{value}, %{self.k.block}]")
        self.k.do(f"br label %{target}")

    def give(self, item: Pointer) -> None:
        """A new reference, or null."""
        self._to("push", item.text)

    def verdict(self, answer: Index) -> None:
        """Positive passes. Anything else fails, perhaps with an exception set."""
        self._to("judge", str(answer))

    def leave(self, item: Pointer) -> None:
        self._to("exit", item.text)

    def require(self, condition: Reg) -> None:
        self.k.do(f"br {condition}, label %passed, label %failed")

    def same(self, a: Pointer, b: Pointer | str) -> Reg:
        return Reg(self.k, self.k.emit(f"icmp eq {a}, {b if isinstance(b, str) else b.text}"), DType.bool)

    def put(self, place: Pointer, item: Pointer) -> None:
        self.k.do(f"store {item}, {place}")

    # The table

    def header(self, word: int) -> Int:
        return (self.table + word).load_index()

    def operand(self, number: Index) -> Pointer:
        """A borrowed reference."""
        k, place = self.k, self.pc + (number + 1)
        word = place.load_index()
        register = self.registers.to(DType.u8) + (word - 1)
        chosen = k.emit(f"select {k.test(word % 2, 'eq', 1)}, {register}, {place}")
        return Pointer(k, chosen, DType.i64).load_pointer(DType.i64)

    def operands(self, first: int) -> Iterator[tuple[Index, Pointer]]:
        for number in self.k.loop(first, self.count):
            yield number - first, self.operand(number)

    def _enter(self) -> Pointer:
        k = self.k
        self.unless(k.test(Int(k, "%given"), "eq", self.header(words.ROOTS)), "misused")
        place = [k.scalar(self.address(self.few_registers))]
        with k.when(k.test(self.header(words.REGISTERS), "sgt", words.FEW_REGISTERS), place):
            place[0] = k.scalar(self.address(self.pointer("PyMem_Malloc", self.header(words.REGISTERS) * 8)))
        registers = Pointer(k, k.emit(f"inttoptr {place[0]} to ptr"), DType.i64)
        self.unless(~self.same(registers, "null"), "starved")
        for number in k.loop(0, Int(k, "%given")):
            root = (Pointer(k, "%roots", DType.i64) + number).load_pointer(DType.i64)
            self.c("void", "Py_IncRef", root)
            self.put(registers + number, root)
        return registers

    def _dispatch(self) -> None:
        k, first = self.k, self.table + words.HEADER
        before = k.block
        k.do("br label %dispatch")
        self.label("dispatch")
        k.do(f"%pc = phi ptr [{first.text}, %{before}], [%following, %passed], [%following, %advance]")
        k.do(f"%top = phi i64 [%given, %{before}], [%top, %passed], [%higher, %advance]")
        k.do("%word = load i64, ptr %pc\n%op = and i64 %word, 255")
        k.do("%shifted = lshr i64 %word, 8\n%count = and i64 %shifted, 16777215")
        k.do(f"%following = getelementptr i64, ptr %pc, i64 {self.count + 1}")
        cases = " ".join(f"i64 {op.value}, label %{op.name}" for op in Opcode)
        k.do(f"switch i64 %op, label %impossible [{cases}]\nimpossible:\nunreachable")

    def _trail(self) -> Iterator[Pointer]:
        """A block for tables that have one, with the next register's place in it."""
        with self.k.when(self.k.test(self.header(words.TRAIL), "ne", 0)):
            yield (self.table + words.TRAIL).load_pointer(DType.i64) + Int(self.k, "%top") * 2

    def _join(self) -> None:
        k = self.k
        self.label("push")
        k.do(f"%value = phi ptr {', '.join(self.edges['push'])}\n%null = icmp eq ptr %value, null")
        k.do("br i1 %null, label %failed, label %pushed")
        self.label("pushed")
        self.put(self.registers + Int(k, "%top"), Pointer(k, "%value", DType.i64))
        for trail in self._trail():
            self.put(trail, Pointer(k, "%value", DType.i64))
            coming, tensor = ((trail + (2 * words.AHEAD + part)).load_pointer(DType.u8) for part in range(2))
            for line in (coming + -24, coming + 24, tensor + 16, tensor + 80, tensor + 160, self.pc + 256):
                k.call("void", "llvm.prefetch.p0", line, "i32 0", "i32 3", "i32 1")
        k.do("br label %advance\nadvance:\n%higher = add i64 %top, 1\nbr label %dispatch")

        self.label("judge")
        k.do(f"%answer = phi i64 {', '.join(self.edges['judge'])}")
        self.require(k.test(Int(k, "%answer"), "sgt", 0))
        k.do("passed:\nbr label %dispatch")

        self.label("failed")
        owner = Int(k, k.emit("ashr i64 %word, 32"))
        self.unless(~self.same(self.pointer("PyErr_Occurred"), "null"), "missed")
        ordinary = self.small("PyErr_ExceptionMatches", (self.table + words.EXCEPTION).load_pointer(DType.i64))
        self.unless(k.test(ordinary, "ne", 0) & k.test(owner, "ne", words.NOBODY), "raised")
        self.c("void", "PyErr_Clear")
        k.do("br label %missed")
        self.label("missed")
        self.leave(self.pointer("PyLong_FromSsize_t", owner))
        self.label("raised")
        self.leave(Pointer(k, "null", DType.i64))

        self.label("exit")
        k.do(f"%outcome = phi ptr {', '.join(self.edges['exit'])}")
        for number in k.loop(0, Int(k, "%top")):
            (self.registers + k.min(number + words.AHEAD, Int(k, "%top") - 1)).load_pointer(DType.u8).prefetch()
            self.c("void", "Py_DecRef", (self.registers + number).load_pointer(DType.i64))
        with k.when(~self.same(self.registers, self.few_registers)):
            self.c("void", "PyMem_Free", self.registers)
        k.do("ret ptr %outcome")
        self.label("misused")
        self.c("i32", "PyErr_BadArgument")
        k.do("ret ptr null")
        self.label("starved")
        k.do(f"ret {self.pointer('PyErr_NoMemory')}")

    # Python's objects

    def _item(self) -> None:
        self.give(self.pointer("PyObject_GetItem", self.operand(0), self.operand(1)))

    def _unless_as_before(self, otherwise: Opcode, same: str) -> tuple[Pointer, Int]:
        """Go to `same` if the dict has the tag that the op remembers. Else: the op's memory, and the tag for it."""
        k, mapping, memory = self.k, self.operand(0), self.pc + 3
        self.unless(k.test(self._type_of(mapping), "eq", self.header(words.VERSIONED)), otherwise.name)
        tag = (mapping.to(DType.u8) + self.header(words.VERSION_OFFSET)).to(DType.i64).load_index()
        self.unless(k.test(tag, "ne", memory.load_index()), same)
        return memory, tag

    def _value(self) -> None:
        memory, tag = self._unless_as_before(Opcode.ITEM, "remembered")
        found = self.pointer("PyObject_GetItem", self.operand(0), self.operand(1))
        self.unless(~self.same(found, "null"), "failed")
        memory.store(self.k.scalar(tag))
        self.put(memory + 1, found)  # while the tag is the same, the dict keeps it alive
        self.give(found)
        self.label("remembered")
        self.c("void", "Py_IncRef", found := (self.pc + 4).load_pointer(DType.i64))
        self.give(found)

    def _lacks(self) -> None:
        memory, tag = self._unless_as_before(Opcode.ABSENT, "passed")
        self.unless(self.k.test(self.small("PyDict_Contains", self.operand(0), self.operand(1)), "eq", 0), "failed")
        memory.store(self.k.scalar(tag))
        self.k.do("br label %passed")

    def _namespace(self) -> None:
        self.give(self.pointer("PyObject_GenericGetDict", self.operand(0), "ptr null"))

    def _code_is(self) -> None:
        self.require(self.same(self.pointer("PyFunction_GetCode", self.operand(0)), self.operand(1)))

    def _globals_are(self) -> None:
        self.require(self.same(self.pointer("PyFunction_GetGlobals", self.operand(0)), self.operand(1)))

    def _attribute(self) -> None:
        self.give(self.pointer("PyObject_GetAttr", self.operand(0), self.operand(1)))

    def _called(self, first: int = 0) -> Pointer:
        """The arguments go in the registers that are still free."""
        arguments = self.registers + Int(self.k, "%top")
        for number, item in self.operands(first + 1):
            self.put(arguments + number, item)
        return self.pointer("PyObject_Vectorcall", self.operand(first), arguments, self.count - (first + 1), "ptr null")

    def _call(self) -> None:
        self.give(self._called())

    def _tuple(self) -> None:
        made = self.pointer("PyTuple_New", self.count)
        self.unless(~self.same(made, "null"), "failed")
        for number, item in self.operands(0):
            self.c("void", "Py_IncRef", item)
            self.c("i32", "PyTuple_SetItem", made, number, item)
        self.give(made)

    def _truth_of_new(self, item: Pointer) -> None:
        self.unless(~self.same(item, "null"), "failed")
        answer = self.small("PyObject_IsTrue", item)
        self.c("void", "Py_DecRef", item)
        self.verdict(answer)

    def _holds(self) -> None:
        self._truth_of_new(self._called())

    def _gives(self) -> None:
        self.c("void", "Py_DecRef", answer := self._called(1))  # it takes null too; only the address is used after
        self.require(self.same(answer, self.operand(0)))

    def _same(self) -> None:
        self.k.do(f"br {self.same(self.operand(1), self.operand(2))}, label %passed, label %{Opcode.HOLDS.name}")

    def _is(self) -> None:
        self.require(self.same(self.operand(0), self.operand(1)))

    def _type_of(self, item: Pointer) -> Int:
        return (item.to(DType.u8) + self.header(words.TYPE_OFFSET)).to(DType.i64).load_index()

    def _type_is(self) -> None:
        self.require(self.k.test(self._type_of(self.operand(0)), "eq", self.address(self.operand(1))))

    def _equal(self) -> None:
        self._truth_of_new(self.pointer("PyObject_RichCompare", self.operand(0), self.operand(1), f"i32 {_EQUALS}"))

    def _absent(self) -> None:
        self.require(self.k.test(self.small("PySequence_Contains", self.operand(0), self.operand(1)), "eq", 0))

    def _truthy(self) -> None:
        self.verdict(self.small("PyObject_IsTrue", self.operand(0)))

    def _falsy(self) -> None:
        self.require(self.k.test(self.small("PyObject_IsTrue", self.operand(0)), "eq", 0))

    def _length_is(self) -> None:
        wanted = self._natural(self.operand(1))
        self.require(self.k.test(self.integer("PyObject_Size", self.operand(0)), "eq", wanted))

    def _natural(self, item: Pointer) -> Int:
        number = self.number(item)
        self.unless(self.k.test(number, "sge", 0), "failed")
        return number

    def _sorted(self, address: Callable[[Pointer], Int]) -> Iterator[tuple[Int, Int, Reg]]:
        """A loop over the second operand's items by `address`: the position of each, that, and whether it is written.

        No Python runs meanwhile, so threads can share the sorter.
        """
        k, space = self.k, self.pointer("PyByteArray_AsString", self.operand(0))
        count = space.load_index()
        order, written, addresses = (space + (count * part + 1) for part in range(3))
        for number in k.loop(0, count):
            (addresses + number).store(k.scalar(address(self._part(self.operand(1), number))))
        for end in k.loop(1, count):  # an insertion sort
            placed, moving = f"placed{len(k.lines)}", (order + end).load_index()
            for back in k.loop(0, end):
                earlier = (order + (end - back - 1)).load_index()
                self.unless((addresses + earlier).load() > (addresses + moving).load(), placed)
                (order + (end - back)).store(k.scalar(earlier))
                (order + (end - back - 1)).store(k.scalar(moving))
            k.do(f"br label %{placed}")
            self.label(placed)
        for rank in k.loop(0, count):
            position = (order + rank).load_index()
            yield position, (addresses + position).load_index(), k.test((written + position).load_index(), "ne", 0)

    def _part(self, parts: Pointer, number: Index) -> Pointer:
        found = self.pointer("PyTuple_GetItem", parts, number)
        self.unless(~self.same(found, "null"), "failed")
        return found

    def _apart(self) -> None:
        k, any_end, written_end = self.k, self.sizes, self.strides
        for end in (any_end, written_end):
            end.store(k.scalar(0))
        for position, start, written in self._sorted(self._natural):
            extent = self._natural(self._part(self.operand(2), position))
            limit = k.choose(written, any_end.load_index(), written_end.load_index())
            self.unless(k.test(extent, "eq", 0) | k.test(start, "sge", limit), "failed")
            any_end.store(k.scalar(k.max(any_end.load_index(), start + extent)))
            written_end.store(k.scalar(k.max(written_end.load_index(), k.choose(written, start + extent, 0))))
        k.do("br label %passed")

    def _distinct(self) -> None:
        k, previous = self.k, self.result
        previous.store(k.scalar(0))
        for _, address, _ in self._sorted(self.address):
            self.unless(k.test(address, "ne", previous.load_index()), "failed")
            previous.store(k.scalar(address))
        k.do("br label %passed")

    def _count(self) -> None:
        word = self.pointer("PyByteArray_AsString", self.operand(0))
        word.store(left := word.load() - 1)
        self.unless(left <= 0, "passed")
        self.c("void", "Py_DecRef", answer := self._called(1))
        self.require(~self.same(answer, "null"))

    def _unless_zero(self) -> None:
        status = self.number(self.operand(0))
        self.unless(self.k.test(status, "ne", 0), "passed")
        self.leave(self.pointer("PyLong_FromSsize_t", 0 - status))

    def _return(self) -> None:
        self.c("void", "Py_IncRef", item := self.operand(0))
        self.leave(item)

    # Tensors

    def _handle(self, otherwise: Opcode) -> Pointer:
        """That of the second operand, if it is a plain tensor."""

        def among(found: Int, word: int) -> Reg:
            return self.k.test(found, "eq", self.header(word)) | self.k.test(found, "eq", self.header(word + 1))

        tensor = self.operand(1)
        self.unless(among(self._type_of(tensor), words.CLASSES), otherwise.name)
        handle = tensor.to(DType.u8) + self.header(words.HANDLE_OFFSET)
        keys = (handle.load_pointer(DType.u8) + self.header(words.KEYS_OFFSET)).to(DType.i64).load_index()
        self.unless(among(keys, words.KEYS), otherwise.name)
        for trail in self._trail():
            self.put(trail + 1, handle.load_pointer(DType.u8))
        return handle

    def _ask(self, name: str, *arguments: Any) -> Pointer:
        """Where torch has put its answer."""
        self.unless(self.k.test(self.small(words.TORCH + name, *arguments, self.result), "eq", 0), "failed")
        return self.result

    def _address(self) -> None:
        self.give(self.pointer("PyLong_FromSsize_t", self._ask("get_data_ptr", self._handle(Opcode.CALL)).load_index()))

    def _rank(self) -> None:
        self.give(self.pointer("PyLong_FromSsize_t", self._ask("get_dim", self._handle(Opcode.CALL)).load_index()))

    def _one_of(self, name: str) -> None:
        self.unless(self.k.test(self._type_of(self.operand(2)), "eq", self.header(words.INT)), Opcode.CALL.name)
        handle, axis = self._handle(Opcode.CALL), self.number(self.operand(2))
        with self.k.when(self.k.test(axis, "slt", 0)):
            self.c("void", "PyErr_Clear")
        self.unless(self.k.test(axis, "sge", 0), Opcode.CALL.name)
        self.unless(self.k.test(axis, "slt", self._ask("get_dim", handle).load_index()), "failed")
        found = self._ask(name, handle).load_pointer(DType.i64) + axis
        self.give(self.pointer("PyLong_FromSsize_t", found.load_index()))

    def _size(self) -> None:
        self._one_of("get_sizes")

    def _stride(self) -> None:
        self._one_of("get_strides")

    def _plain(self) -> None:
        self._handle(Opcode.HOLDS)
        self.require(self.same(self.operand(2), self.operand(3)))

    def _dtype_is(self) -> None:
        found = self._ask("get_dtype", self._handle(Opcode.HOLDS)).to(DType.i32).load().convert("sext", DType.i64)
        dtype = self._part((self.table + words.DTYPES).load_pointer(DType.i64), Int(self.k, found.text))
        self.k.do(f"br {self.same(dtype, self.operand(2))}, label %passed, label %{Opcode.HOLDS.name}")

    def _contiguous(self) -> None:
        self.require(self._ask("is_contiguous", self._handle(Opcode.HOLDS)).to(DType.bool).load())

    def _grad_is(self) -> None:
        found = self.c("i8", words.REQUIRES_GRAD, self._handle(Opcode.HOLDS).load_pointer(DType.u8))
        answer = self.table + words.BOOLS + Int(self.k, self.k.emit(f"zext i8 {found} to i64")) % 2
        self.require(self.same(self.operand(2), answer.load_pointer(DType.i64)))

    def _each(self, numbers: Pointer, count: Index, use: Callable[[Index, Int], None]) -> None:
        """`numbers` must be a tuple of `count` ints, none of them negative."""
        self.unless(self.k.test(self.integer("PyTuple_Size", numbers), "eq", count), "failed")
        for axis in self.k.loop(0, count):
            use(axis, self._natural(self.pointer("PyTuple_GetItem", numbers, axis)))

    def _all_of(self, name: str) -> None:
        handle = self._handle(Opcode.HOLDS)
        rank = self._ask("get_dim", handle).load_index()
        found = self._ask(name, handle).load_pointer(DType.i64)

        def compare(axis: Index, wanted: Int) -> None:
            self.unless(self.k.test((found + axis).load_index(), "eq", wanted), "failed")

        self._each(self.operand(2), rank, compare)
        self.k.do("br label %passed")

    def _shape_is(self) -> None:
        self._all_of("get_sizes")

    def _strides_are(self) -> None:
        self._all_of("get_strides")

    def _empty(self) -> None:
        k, rank = self.k, self.integer("PyTuple_Size", self.operand(0))
        self.unless(k.test(rank, "ule", words.MAX_RANK), "failed")
        self._each(self.operand(0), rank, lambda axis, size: (self.sizes + axis).store(k.scalar(size)))
        self._each(self.operand(1), rank, lambda axis, stride: (self.strides + axis).store(k.scalar(stride)))
        dtype, device = (self.narrow(self._natural(self.operand(number))) for number in (2, 3))
        handle = self._ask("empty_strided", rank, self.sizes, self.strides, dtype, device, "i32 -1")
        handle = handle.load_pointer(DType.u8)
        tensor = self.pointer(words.WRAP, handle)
        self.c("i32", words.TORCH + "delete_tensor_object", handle)
        self.give(tensor)

    def _run(self) -> None:
        k, call = self.k, self.pointer("PyBytes_AsString", self.operand(0))
        self.unless(~self.same(call, "null"), "failed")
        driver, frame, first, last = (
            (call + word).load_pointer(DType.i64) for word in (words.DRIVER, words.FRAME, words.FIRST, words.LAST)
        )
        self.unless(k.test(self.number(self.operand(1)), "sle", (call + words.CAPACITY).load_index()), "failed")
        for number, item in self.operands(1):  # the threads, and then the addresses
            (frame + (number + plan.THREADS)).store(k.scalar(self._natural(item)))
        start = [k.scalar(self.address(first))]
        with k.repeat(start) as leave:
            thread = self.pointer("PyEval_SaveThread")
            step = k.emit(f"inttoptr {start[0]} to ptr")
            status = Int(k, k.emit(f"call i64 {driver.text}({frame}, ptr {step}, {last})"))
            self.c("void", "PyEval_RestoreThread", thread)
            leave(k.test(status, "sgt", plan.BREAK))
            self.unless(k.test(self.small("PyErr_CheckSignals"), "eq", 0), "raised")
            start[0] = k.scalar(plan.BREAK - status)
        self.give(self.pointer("PyLong_FromSsize_t", status))


def entry_text() -> str:
    """`PyObject *(self, arguments, count)`, for `METH_FASTCALL`. `self` is a tuple of the table and more."""
    module = Module(TARGETS["portable"], emit_pointwise)
    _GuardInterpreter(module)
    return module.text()
