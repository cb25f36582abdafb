"""The user's function and its calls, made ready for the journal. Each task's key is made here."""

import functools
import inspect
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from types import CoroutineType
from typing import Any, NamedTuple

import msgspec

from hpcdispatch.errors import DispatchError, UsageTypeError
from hpcdispatch.file_io import Buffer
from hpcdispatch.journal.directory import INLINE_LIMIT, Blobs
from hpcdispatch.journal.records import HIDDEN, Arguments, Code, Details, Key, Stored
from hpcdispatch.tasks import values
from hpcdispatch.tasks.code.fingerprint import Fingerprint, python_version
from hpcdispatch.tasks.code.module_state import ModuleStates
from hpcdispatch.tasks.code.modules import origin_of
from hpcdispatch.tasks.code.slot_start import SlotStart
from hpcdispatch.tasks.code.snapshot import GlobalsSnapshot
from hpcdispatch.tasks.command import Command, spec_in, spec_of
from hpcdispatch.tasks.keys import Encoder, NameOnlyEncoder, digest, encode_call, qualified_name
from hpcdispatch.tasks.process_settings import dump_settings
from hpcdispatch.tasks.variables import holds_credential, is_credential

AnyCallable = Callable[..., Any]
Args = tuple[Any, ...]


class Call(msgspec.Struct, gc=False):
    """One call, pickled, with its key."""

    key: Key
    arguments: Arguments
    #: The user's functions, classes and modules among the arguments, which are its code too.
    own_code: tuple[Any, ...]
    promises: list[values.Promise]
    details: Details | None = None
    #: Kept only for a command.
    keywords: dict[str, Any] | None = None


class SlotSetup(NamedTuple):
    """What every slot of a Dispatcher does before its first task."""

    initializer: AnyCallable | None = None
    uploads: str | None = None


def function_name(function: AnyCallable) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, Command):
        return spec_of(function).name
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def pickle_function(function: AnyCallable, start: SlotStart | None = None) -> bytes:
    if not callable(function):
        raise UsageTypeError(
            f"{function!r:.60} is not a function. Pass the function itself and then its "
            "arguments: submit(f, x), not submit(f(x))."
        )
    try:
        return values.dump_code(function, start.is_given if start else None)
    except Exception as error:
        raise UsageTypeError(
            f"{function_name(function)} cannot be sent to other nodes: {error}. Make that object "
            "inside the function, or move the function into a module that you import."
        ) from None


def shared(blobs: Blobs, value: object) -> object:
    """What to pass to many calls in place of the value. It gives the same keys."""
    promises: list[values.Promise] = []
    encoder = Encoder()
    try:
        parts, encoded = values.dump_parts(value, promises), encoder.encode(value)
    except Exception:
        return value  # The call reports that, with the argument's name.
    if promises or sum(map(len, parts)) <= INLINE_LIMIT:
        return value
    return values.Shared(blobs.store_blob(*parts), encoded, encoder.own_code)


def awaited(returned: object) -> object:
    """A call's result: what it returned or, for an `async def`, what that comes to."""
    if type(returned) is not CoroutineType:
        return returned
    import asyncio

    return asyncio.run(returned)


class SavedFunction(NamedTuple):
    code: Code
    fingerprint: Fingerprint
    #: By their fields, the parts of `code` that may hold a secret, and have yet to be stored.
    private: dict[str, bytes]


class Function:
    """A user's function. Its method `call` makes each task's key."""

    def __init__(
        self,
        function: AnyCallable,
        pickled: bytes,
        version: str | None,
        setup: SlotSetup,
        directory: str,
    ) -> None:
        """Its tasks start in `directory`."""
        self._setup = setup
        self.name = function_name(function)
        spec = spec_in(function)
        self.is_command, self.has_stdout = bool(spec), bool(spec and "stdout" in spec.paths)
        self.callable = function
        self.pickled = pickled
        self._version = version
        self._snapshots: list[GlobalsSnapshot] = []
        encoder = Encoder(directory=directory)
        try:
            self._identity = digest(encoder.encode((function, version)))
            self._own_code = encoder.own_code
        except Exception as error:
            raise UsageTypeError(
                f"The values bound to {self.name} cannot be told apart from others: {error}. "
                "Wrap the call in a plain function."
            ) from None

    def call(
        self, blobs: Blobs, args: Args, kwargs: dict[str, Any], key: str | None, salt: bytes
    ) -> Call:
        if isinstance(self.callable, Command):
            self._check_command(self.callable, args, kwargs)
            # Format 1 took {i:03d} for plain text, so its results are those of another command.
            salt += b"formats" * spec_of(self.callable).has_formats(kwargs)
        try:
            arguments, promises = values.dump_arguments(blobs, args, kwargs)
        except OSError:
            raise
        except Exception as error:
            raise self._unpicklable(args, kwargs, error) from None
        if key is not None:
            encoder = Encoder(lenient=True)
            with suppress(Exception):  # They are not compared, but their modules' state travels.
                encoder.encode((args, kwargs))
            named = digest(Encoder().encode((key, self._version)))
            return Call(named, arguments, tuple(encoder.own_code), promises)
        try:
            encoded, own_code = encode_call(args, kwargs, Encoder)
        except Exception as error:
            raise UsageTypeError(
                f"No key can be made from the arguments of {self.name}: {error}. "
                "Name the task yourself, with options(key=...)."
            ) from None
        return Call(digest(self._identity + encoded + salt), arguments, own_code, promises)

    def format_1_key(self, call: Call, args: Args, kwargs: dict[str, Any], salt: bytes) -> Key:
        """The key in format 1. It differs only for code that was loaded by path, or generated."""
        if not (self._has_origins or any(origin_of(each) is not None for each in call.own_code)):
            return call.key
        identity = digest(NameOnlyEncoder().encode((self.callable, self._version)))
        return digest(identity + encode_call(args, kwargs, NameOnlyEncoder)[0] + salt)

    @functools.cached_property
    def _has_origins(self) -> bool:
        return any(origin_of(each) is not None for each in self._own_code)

    @staticmethod
    def _check_command(command: Command, args: Args, kwargs: dict[str, Any]) -> None:
        if args:
            raise UsageTypeError(
                f"{command!r} takes keywords only. Use submit(command, name=value), or "
                "parameter_sweep in place of map."
            )
        spec_of(command).fill(with_dummy_values(kwargs))

    def _unpicklable(self, args: Args, kwargs: dict[str, Any], error: Exception) -> DispatchError:
        given = *args, *kwargs.values()
        if any(isinstance(v, Future) and not isinstance(v, values.Promise) for v in given):
            return UsageTypeError(
                f"{self.name} cannot wait for another executor's future. Pass its .result()."
            )
        cause = "an argument"
        for name, value in name_arguments(self.parameters, args, kwargs).items():
            try:
                values.promises_in(value)
            except Exception:
                cause = f"the argument {name!r}"
        return UsageTypeError(
            f"In a call of {self.name}, {cause} cannot be pickled: {error}. Pass plain data, "
            "such as a path, and make the object inside the function."
        )

    def is_current(self) -> bool:
        """Whether the globals of the user's modules are as they were at each `save`."""
        return all(snapshot.is_current() for snapshot in self._snapshots)

    def _watch(self, reach: Fingerprint) -> None:
        of_script = {("__main__", name) for name in reach.script_globals}
        places = {*reach.places, *reach.patches, *of_script}
        watched = [(vars(sys.modules[module]), name) for module, name in places]
        held = [function.args for function in reach.changed_results.values()]
        self._snapshots.append(GlobalsSnapshot([*watched, *reach.of_slot], held))

    def lineage(self, own_code: Collection[Any]) -> bytes:
        """Which of the user's functions and classes are called, whatever their code says today."""
        names = {
            (qualified_name(each), each.__code__ if each.__name__ == "<lambda>" else None)
            if (origin := origin_of(each)) is None
            else (qualified_name(each), origin or each)
            for each in (*self._own_code, *own_code)
            if not inspect.ismodule(each)
        }
        return digest(Encoder().encode((self.name, self._version, names)))

    def save(
        self,
        blobs: Blobs,
        states: ModuleStates,
        compared: Collection[Any],
        uncompared: Collection[Any],
    ) -> SavedFunction:
        """Store its code. The last two arguments are the user's code among a call's arguments."""
        (initializer, uploads), start, site = self._setup, states.start, states.site
        roots = [self.callable, initializer, *self._own_code, *compared]
        fingerprint = reach = Fingerprint(roots, states)
        if uncompared:
            reach = Fingerprint([*roots, *uncompared], states)
        if initializer:
            name = "the initializer"
            inherited = start.submission.fingerprint.get(name) if start else None
            fingerprint.add(name, inherited or digest(Encoder(lenient=True).encode(initializer)))
        if isinstance(self.callable, Command):
            for name, value in site.call(spec_of(self.callable).code).items():
                fingerprint.add(name, value)
        if uploads:
            fingerprint.add("upload_files", uploads.encode())
        site.check_imports(reach.fresh.reads)
        self._watch(reach)
        state = states.dump(
            reach.places, reach.patches, reach.fresh, reach.script_globals, reach.script_caches
        )
        private: dict[str, bytes] = {}

        def store(field: str, *parts: Buffer, is_private: bool = False) -> Stored:
            if is_private or any(map(holds_credential, parts)):
                private[field] = b"".join(parts)
                return b""
            return blobs.store(*parts)

        texts = spec_of(self.callable).texts if isinstance(self.callable, Command) else []
        code = Code(
            function=store("function", self.pickled),
            modules=blobs.store_blob(states.modules.save(reach.modules, site.counterpart)),
            directory=site.cwd,
            path=site.import_path(),
            python=python_version(),
            uploads=uploads,
            process_settings=blobs.store(dump_settings()),
            named_variables=reach.named_variables(),
            named_files=reach.named_files(),
            tracks_imports=reach.tracks_imports,
            may_submit=reach.may_submit(),
            credentials=[
                name
                for name in sorted(filter(is_credential, site.environment().variables))
                if reach.names(name) or any(name in text for text in texts)
            ],
        )
        if start:
            parents = start.submission.code
            code.initializer, code.module_state = parents.initializer, parents.module_state
        elif initializer:
            code.initializer = store("initializer", pickle_function(initializer))
        if state:
            # With files that imports read come globals that nobody has changed, such as passwords.
            field = "later_state" if start else "module_state"
            setattr(code, field, store(field, *state, is_private=bool(reach.fresh.reads)))
        return SavedFunction(code, fingerprint, private)

    def traits(self) -> dict[str, Any]:
        defaults = {
            p.name: p.default for p in _parameters(self.callable) if p.default is not p.empty
        }
        if isinstance(self.callable, Command):
            return {"version": self._version, "command": spec_of(self.callable).trait}
        return {
            name: value if _fits_a_cell(value) else reprlib.repr(value)
            for name, value in {"version": self._version, **defaults}.items()
        }

    @functools.cached_property
    def parameters(self) -> list[str]:
        return parameters_of(self.callable)


def with_dummy_values(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A command's keywords with a number for each future, so that they can be checked."""
    return {k: 0 if isinstance(v, values.Promise) else v for k, v in kwargs.items()}


def parameters_of(function: AnyCallable) -> list[str]:
    """The names of the parameters that can be given by position."""
    return [p.name for p in _parameters(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _parameters(function: AnyCallable) -> Iterable[inspect.Parameter]:
    return signature.parameters.values() if (signature := signature_of(function)) else ()


def _fits_a_cell(value: object) -> bool:
    if type(value) is int:
        return abs(value) < 2**63
    return type(value) in (type(None), bool, float) or (
        type(value) is str and value.isprintable() and len(value) < 200
    )


def name_arguments(parameters: list[str], args: Args, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(parameters):
        parameters = [*parameters, *(f"arg{index}" for index in range(len(parameters), len(args)))]
    named = dict(zip(parameters, args))  # noqa: B905  The keyword would double the time.
    if kwargs:
        named |= kwargs
        named.pop(HIDDEN, None)
    return named


def signature_of(function: AnyCallable, follow_wrapped: bool = True) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None
