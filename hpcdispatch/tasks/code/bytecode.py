"""What compiled code does, apart from how its source was laid out.

Compiled code is what really runs, and is there for notebooks and `python -c` as for files.
"""

import dis
import functools
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN", "PUSH_NULL"}
#: Which of these `np.sin(x)` compiles to depends on whether `np` is imported in the same file.
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}
_METADATA = ("__doc__", "__firstlineno__")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_INTROSPECTION = {"vars", "__dict__", "getmembers", "attrgetter", "methodcaller", "eval", "exec"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_COMPUTED_GETATTR = re.compile(r"getattr (?!LOAD_\w+( LOAD_ATTR)*( LOAD_CONST)+ (PRE)?CALL)")


def normal_form(code: CodeType) -> tuple[Any, ...]:
    """Signature and instructions, free of comments, docstrings, line numbers and file names."""
    bytecode = dis.Bytecode(code)
    instructions = _without_metadata(each for each in bytecode if each.opname not in _PADDING)
    offsets = [each.offset for each in instructions]
    steps = [
        (
            _SYNONYMS.get(each.opname, each.opname),
            bisect_left(offsets, each.argval) if each.opcode in _JUMPS else _operand(code, each),
        )
        for each in instructions
    ]
    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(bytecode, "exception_entries", ())
    ]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return parameters, code.co_flags & _SIGNATURE_FLAGS, steps, handlers


def _without_metadata(instructions: Iterable[dis.Instruction]) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for each in instructions:
        if each.opname == "STORE_NAME" and each.argval in _METADATA:
            kept.pop()
        else:
            kept.append(each)
    return kept


def outline(code: CodeType) -> list[tuple[str, object]]:
    """Its own instructions in a form that compares with `==`, nested code left out."""
    steps: list[tuple[str, object]] = normal_form(code)[2]
    return [(name, None if isinstance(operand, CodeType) else operand) for name, operand in steps]


def _operand(code: CodeType, instruction: dis.Instruction) -> object:
    # On Python 3.11, `dis` leaves out the names of a call's keywords.
    is_constant = instruction.opcode in dis.hasconst and instruction.arg is not None
    return code.co_consts[instruction.arg or 0] if is_constant else instruction.argval


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of all functions and classes defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    every = (each for inner in nested(code) for each in dis.get_instructions(inner))
    return [each for each in every if each.opname not in _PADDING]


def globals_read(code: CodeType) -> set[str]:
    return {i.argval for i in _instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def attributes_read(code: CodeType) -> set[str]:
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return {i.argval for i in _instructions(code) if i.opname in reads}


def names_used_whole(code: CodeType) -> set[str]:
    """Globals and attributes that are stored or passed on, as in `f(x)`, and not only `x.y`."""
    return {
        each.argval
        for each, following in pairwise(_instructions(code))
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR")
        and following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
    }


def imports(code: CodeType, package: str | None) -> set[str]:
    """The full names of the modules that the code may import, and of their packages."""
    instructions = _instructions(code)
    found: set[str] = set()
    for level, members, statement in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        if statement.opname == "IMPORT_NAME":
            outer = (package or "").split(".")
            parts = outer[: len(outer) + 1 - level.argval] if level.argval else []
            parts += filter(None, statement.argval.split("."))
            found.update(".".join(parts[: n + 1]) for n in range(len(parts)))
            found.update(".".join([*parts, member]) for member in members.argval or ())
    return found


def names_written(code: CodeType) -> set[str]:
    """The globals and attributes to which it assigns."""
    return {i.argval for i in _instructions(code) if i.opname in ("STORE_GLOBAL", "STORE_ATTR")}


def strings_in(code: CodeType) -> set[str]:
    """The strings that it loads, which leaves out docstrings."""
    found: set[str] = set()
    for each in _instructions(code):
        if each.opname == "LOAD_CONST":
            members = each.argval if isinstance(each.argval, tuple | frozenset) else [each.argval]
            found.update(member for member in members if isinstance(member, str))
    return found


def computes_attributes(code: CodeType) -> bool:
    """Whether it may take any attribute of an object, as `getattr(x, name)` does."""
    if not _INTROSPECTION.isdisjoint(globals_read(code) | attributes_read(code)):
        return True
    steps = [
        "getattr" if i.argval == "getattr" else "LOAD_CONST" if i.opname in _CONSTANTS else i.opname
        for i in _instructions(code)
    ]
    return bool(_COMPUTED_GETATTR.search(" ".join(steps)))
