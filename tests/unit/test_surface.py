"""What programs may count on. A released line of surface.txt changes only with an upgrade step."""

import inspect
import re

import click

import hpcdispatch as hd
from hpcdispatch.cli import main
from hpcdispatch.client.futures import Sweep, TaskFuture
from hpcdispatch.client.graph import GraphFutures
from hpcdispatch.client.learners import Learners
from hpcdispatch.options import declared
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.tasks.command import CommandResult

from helpers import TESTS, here


def signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return inspect.Signature(bare)


def keywords(title, kind):
    return [f"{title}({name}={option.default!r})" for name, option in declared(kind).items()]


def members(title, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hpcdispatch")]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        member = inspect.getattr_static(kind, name)
        yield f"{title}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def python_names():
    yield from keywords("Dispatcher", RunSettings)
    yield from keywords("Dispatcher.options", TaskOptions)
    yield from members("current_task()", type(hd.current_task()))
    for name in hd.__all__:
        value = getattr(hd, name)
        if hasattr(value, "job_script"):
            yield from keywords(name, value)
            yield f"{name}.job_script{signature(value.job_script)}"
        elif not isinstance(value, type):
            yield f"{name}{signature(value)}"
        elif issubclass(value, Exception):
            yield f"{name} is a {value.__base__.__name__}"
        else:
            yield f"{name}{signature(value)}"
            yield from members(name, value)


def returned_names():
    """Of the objects that are not exported, but handed out."""
    for title, kind in {
        "future": TaskFuture,
        "sweep": Sweep,
        "run_graph()": GraphFutures,
        "run_learners()": Learners,
        "Command()()": CommandResult,
    }.items():
        yield from members(title, kind)


def fields():
    here("script run WORK:square --grid i=1 --scheduler slurm")
    run = hd.Run("run")
    yield from (f"status: {name}" for name in run.status())
    yield from (f"status: tasks.{name}" for name in run.status()["tasks"])
    yield from (f"row: {name}" for name in run.results()[0].keys() - {"i"})


def flags():
    context = click.Context(main)
    for verb in main.list_commands(context):
        for parameter in main.get_command(context, verb).params:
            if not isinstance(parameter, click.Option):
                yield f"hpcdispatch {verb} <{parameter.name}>"
                continue
            value = "|".join(getattr(parameter.type, "choices", ["X"]))
            takes = "" if parameter.is_flag else f" {value}" + " ..." * parameter.multiple
            yield from (f"hpcdispatch {verb} {flag}{takes}" for flag in parameter.opts)


def test_names_signatures_defaults_fields_and_flags_are_as_released():
    surface = {*python_names(), *returned_names(), *fields(), *flags()}
    assert surface == {*(TESTS / "surface.txt").read_text().splitlines()}


def test_help_shows_ten_common_flags_first_and_the_rest_in_sections():
    _, common, *sections = re.split(r"(?m)^[A-Z][\w ]+:$", here("submit --help").stdout)
    flags = [re.findall(r"(?m)^  (--[\w-]+)", section) for section in (common, *sections)]
    assert len(flags[0]) == 10
    assert {"--grid", "--cores", "--walltime"} < {*flags[0]}
    assert max(map(len, flags)) < 16
