"""Reads a pickle as plain data. What the pickle would import or call is only written down."""

import io
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from sidecar.parsing.checkpoints.contents import Incomplete, Unsupported

MAX_OPERATIONS = 3_000_000
MAX_HELD_BYTES = 64 << 20
"""For the objects of one pickle, by a rough count."""
MAX_TEXT_BYTES = 1024
MAX_CONTAINERS, MAX_DEPTH, MAX_KEYS = 300_000, 1000, 12
_TOO_MANY = "holds more Python objects than can be read"

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": (), "NEXT_BUFFER": None}
_SLOT_BYTES, _OBJECT_BYTES = 9, 64
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")


class Blob(NamedTuple):
    """Bytes or long text, left where they are in the stream."""

    offset: int
    size: int


@dataclass(slots=True, eq=False)
class Node:
    """A dictionary, or an object that the pickle would have made by calling `name` with `arguments`."""

    name: str
    arguments: Any = ()
    state: Any = None
    pairs: list[Any] | None = None
    """Keys and values in turn. They are never hashed, since a key can be built to take for ever."""

    def items(self) -> Iterator[tuple[Any, Any]]:
        flat = iter(self.pairs or ())
        return zip(flat, flat, strict=False)

    def field(self, name: str) -> Any:
        """A dictionary's value or an object's attribute. None if there is none."""
        holder = self.state if isinstance(self.state, Node) else self
        return next((value for key, value in holder.items() if isinstance(key, str) and key == name), None)


def read_pickle(stream: IO[bytes]) -> Any:
    """Reads one pickle, and leaves the stream just behind it."""
    return _Machine(stream).run()


def walk(root: Any, leaves: frozenset[str]) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Each node that has one of the names in `leaves`, with the keys that lead to it."""
    seen: set[int] = set()
    open_levels: list[tuple[tuple[str, ...], Iterator[tuple[Any, Any]]]] = [((), iter([(None, root)]))]
    while open_levels:
        above, children = open_levels[-1]
        if (child := next(children, None)) is None:
            open_levels.pop()
            continue
        key, value = child
        is_named = isinstance(key, str | int) and key not in _MODULE_PARTS
        keys = (*above[1 - MAX_KEYS :], str(key)) if is_named else above
        if isinstance(value, Node) and value.name in leaves:
            yield keys, value
        elif type(value) in (Node, list, tuple) and id(value) not in seen:
            if len(seen) > MAX_CONTAINERS or len(open_levels) > MAX_DEPTH:
                raise Unsupported(_TOO_MANY)
            seen.add(id(value))
            open_levels.append((keys, _children(value)))


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Node):
        yield from value.items()
        yield None, value.arguments
        yield None, value.state
    else:
        yield from enumerate(value) if isinstance(value, list) else ((None, item) for item in value)


class _Machine:
    """Follows the pickle's stack operations, with a `Node` for whatever is not a number, a text, a list or a tuple.

    `pickletools.genops` is not used because it loads every byte string, and NumPy pickles a whole tensor as one.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._held = 0

    def run(self) -> Any:
        for _ in range(MAX_OPERATIONS):
            code = self._stream.read(1)
            if code not in _OPCODES:
                raise Incomplete("is damaged: its pickle is not valid" if code else "is cut short inside its pickle")
            if code == b".":
                return self._stack.pop()
            opcode = _OPCODES[code]
            self._apply(opcode.name, self._argument(opcode.arg) if opcode.arg else None)
            self._held += _SLOT_BYTES
            if self._held > MAX_HELD_BYTES:
                break
        raise Unsupported(_TOO_MANY)

    def _argument(self, argument: pickletools.ArgumentDescriptor) -> Any:
        stream = self._stream
        if argument.n >= 0:
            return argument.reader(io.BytesIO(self._read(argument.n)))
        if argument.n == pickletools.UP_TO_NEWLINE:
            lines = [stream.readline(MAX_TEXT_BYTES) for _ in range(2 if argument.name.endswith("pair") else 1)]
            self._held += 4 * sum(map(len, lines))
            return argument.reader(io.BytesIO(b"".join(lines)))
        size = int.from_bytes(self._read(_LENGTH_BYTES[argument.n]), "little")
        if argument.name.startswith("long") and size <= 8:
            return int.from_bytes(self._read(size), "little", signed=True)
        if "string" in argument.name and size <= MAX_TEXT_BYTES:
            text = self._read(size).decode(errors="replace")
            self._held += size if text.isascii() else 4 * size
            return text
        self._held += _OBJECT_BYTES
        return Blob(stream.seek(size, io.SEEK_CUR) - size, size)

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise Incomplete("is cut short inside its pickle")
        return data

    def _apply(self, operation: str, argument: Any) -> None:
        stack, memo = self._stack, self._memo
        match operation:
            case "MEMOIZE":
                memo.append(stack[-1])
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                if argument > len(memo) + 1:  # Python 2 counts from 1
                    raise Incomplete("is damaged: its pickle is not valid")
                memo += [None] * (argument + 1 - len(memo))
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument])
            case "BININT1":
                stack.append(argument)
            case "MARK":
                self._marks.append(len(stack))
                self._held += _OBJECT_BYTES // 2
            case "SETITEM" | "SETITEMS":
                pairs = self._take(2) if operation == "SETITEM" else self._take_marked()
                self._extend(stack[-1], pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1) if operation == "APPEND" else self._take_marked()
                self._extend(stack[-1], items if isinstance(stack[-1], list) else [None, items])
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                stack.append(self._make(operation, argument))
                self._held += _OBJECT_BYTES

    def _make(self, operation: str, argument: Any) -> Any:
        match operation:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(operation[-1])))
            case "TUPLE":
                return tuple(self._take_marked())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, arguments, *_ = self._take(3 if operation == "NEWOBJ_EX" else 2)
                if called.name.startswith("_rebuild_from_type"):  # PyTorch's way to wrap the call for a subclass
                    return Node(arguments[0].name, arguments[2], arguments[3])
                return Node(called.name, arguments)
            case "EMPTY_DICT" | "DICT":
                return Node("dict", pairs=self._take_marked() if operation == "DICT" else None)
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._take_marked()
            case "GLOBAL":
                return Node(argument.rpartition(" ")[2])
            case "STACK_GLOBAL":
                name = self._take(2)[1]
                return Node(name if isinstance(name, str) else "")
            case "BINPERSID":
                return Node("persistent_id", self._stack.pop())
            case "INST" | "OBJ":
                return Node("", self._take_marked())
            case "EXT1" | "EXT2" | "EXT4":
                return Node("")
        return _CONSTANTS.get(operation, argument)

    def _extend(self, container: Any, items: list[Any]) -> None:
        if isinstance(container, list):
            container += items
        elif container.pairs is None:
            container.pairs = items
            self._held += _OBJECT_BYTES
        else:
            container.pairs += items

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _take_marked(self) -> list[Any]:
        start = self._marks.pop()
        taken = self._stack[start:]
        del self._stack[start:]
        return taken
