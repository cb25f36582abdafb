"""Task options with placeholders, such as `memory="{mem}"`, which each call's parameters fill."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command, with_env
from hpcdispatch.tasks.function import AnyCallable, signature_of
from hpcdispatch.tasks.placeholders import CORES, Placeholders, escape, fields_in, names_in
from hpcdispatch.tasks.values import Promise


def has_placeholders(options: TaskOptions) -> bool:
    return bool(options.unfilled) or any("{" in value for value in options.env.values())


def _sizes_and_variables(options: TaskOptions) -> list[str]:
    return [*options.unfilled.values(), *options.env.values()]


def texts_of(options: TaskOptions) -> list[str]:
    """All of its texts in which placeholders are filled."""
    return [*_sizes_and_variables(options), *options.inputs, *options.outputs, options.until or ""]


def for_parameters(
    fn: AnyCallable, options: TaskOptions, rows: Iterable[Mapping[str, Any]]
) -> tuple[AnyCallable, TaskOptions]:
    """The function and its options, for calls with these keywords.

    A command fills its variables as it starts, which spares a new slot for each value. A function
    is not given a keyword that it does not take, if that is there for an option.
    """
    if not (has_placeholders(options) and (names := {name for row in rows for name in row})):
        return fn, options
    if isinstance(fn, Command):
        known = [*names, CORES]
        varying = {k: escape(v, known) for k, v in options.env.items() if fields_in([v], known)}
        fixed = {k: v for k, v in options.env.items() if k not in varying}
        return with_env(fn, varying), changed(options, env=fixed)
    signature = signature_of(fn, follow_wrapped=False)
    if not signature or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        return fn, options
    used = names_in(_sizes_and_variables(options), names)
    unpassed = sorted(used - signature.parameters.keys())
    return fn, restored(TaskOptions, {**stored(options), "unpassed": unpassed})


def filled(options: TaskOptions, params: Mapping[str, Any]) -> dict[str, Any]:
    """The values of those options that have placeholders. An empty cell leaves the default."""
    for name in names_in(_sizes_and_variables(options), params):
        if isinstance(params[name], Promise):
            raise UsageError(f"{{{name}}} in an option cannot be filled by a future. Pass a value.")
    placeholders = Placeholders(params)
    values: dict[str, Any] = {k: placeholders.fill(v) or None for k, v in options.unfilled.items()}
    for name in values.keys() & {"cores", "ranks"}:  # pandas writes 2.0 in a column with gaps.
        values[name] = values[name] and values[name].removesuffix(".0")
    if options.env:
        lenient = Placeholders(params, with_values(options, values, params).cores, strict=False)
        values["env"] = {name: lenient.fill(value) for name, value in options.env.items()}
    return values


def rounded_up(options: TaskOptions) -> TaskOptions:
    """With two significant digits of memory and expected time, so that many rows are alike."""

    def up(number: float) -> int:
        unit = 10 ** max(0, len(str(math.ceil(number))) - 2)
        return int(math.ceil(number / unit) * unit)

    memory = options.memory and options.memory % 1024 and f"{up(options.memory)}M"
    seconds = options.expected_time and f"{up(options.expected_time)}s"
    return changed(options, memory=memory or None, expected_time=seconds)


def with_values(
    options: TaskOptions, values: Mapping[str, Any], params: Mapping[str, Any]
) -> TaskOptions:
    """The options with the values that these parameters have `filled`."""
    plain = restored(TaskOptions, {k: v for k, v in stored(options).items() if k != "unfilled"})
    try:
        if unfilled := (result := changed(plain, **values)).unfilled:
            raise UsageError(f"{min(unfilled.values())!r} names no parameter.")
    except UsageError as error:
        raise UsageError(f"For the parameters {dict(params)!r:.200}: {error}") from None
    return result
