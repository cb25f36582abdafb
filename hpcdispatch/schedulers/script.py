"""Job scripts: quoting values so that each stays one word, and rendering job_templates/."""

import base64
import functools
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from hpcdispatch.errors import UsageError
from hpcdispatch.options import line, list_of, text, user_path


def shell(value: object) -> str:
    word = str(value)
    if word.isprintable():
        return shlex.quote(word)
    # A line break inside plain quotes could begin a line that a batch system reads as its own.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def slurm_value(value: object) -> str:
    """Quote for sbatch, where a backslash escapes even inside quotes, and nothing is expanded."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word := line(value)):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def pbs_value(value: object) -> str:
    """Quote for qsub. It has no escapes inside quotes, so some values cannot be written at all."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word := line(value), re.ASCII):
        return word
    for quote in "\"'":
        if word.isascii() and quote not in word and "\\" not in word:
            return quote + word + quote
    raise ValueError("cannot be written in a PBS directive: leave out quotes and special letters")


def command_words(value: object) -> list[str]:
    """A command, from a list of words, a program's path, or text that is split as a shell would."""
    if not isinstance(value, str) or os.path.isfile(value):  # noqa: PTH113  Never raises.
        words = list_of(text)(value)
    else:
        words = [os.path.expanduser(word) for word in shlex.split(value)]  # noqa: PTH111
    if not words:
        raise ValueError("must name a program")
    if "/" in words[0]:
        words[0] = str(Path(words[0]).absolute())
    return words


_PACKAGE = Path(__file__).parent.parent


@functools.cache
def _environment() -> Any:
    import jinja2  # Only here, since every slot imports the schedulers.

    environment = jinja2.Environment(
        # A wheel carries the templates inside the package, and a checkout beside it.
        loader=jinja2.FileSystemLoader(
            [_PACKAGE / "job_templates", _PACKAGE.parent / "job_templates"]
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shell"] = shell
    return environment


def template_text(value: object) -> str:
    """A template given as a file or, if it has several lines, as itself."""
    if "\n" in (given := text(value)):
        return given
    try:
        return user_path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot be read: {error}") from None


def serialize(runner_kwargs: Mapping[str, Any]) -> str:
    return base64.b64encode(cloudpickle.dumps(dict(runner_kwargs), protocol=5)).decode()


def named(script: str, job: str) -> str:
    """The script of one job. It carries its name, since a site may rename jobs in the queue."""
    return script.replace("\njob_name=  #", f"\njob_name={job}  #", 1)


def shell_tools(environ: Mapping[str, str], setup: Sequence[str]) -> dict[str, str]:
    """Where this shell has `module`, `conda` and `mamba` from. As functions, they reach no job."""
    names = ("MODULESHOME", "CONDA_EXE", "MAMBA_EXE", "MAMBA_ROOT_PREFIX")
    tools = {name: environ[name] for name in names if environ.get(name)}
    called = re.search(r"\b((?:micro)?mamba) activate", "\n".join(setup))
    if called and (program := shutil.which(called[1])):  # Its hook alone sets no variable.
        tools.setdefault("MAMBA_EXE", program)
    return tools


def render(base: str, custom: str | None, context: Mapping[str, Any]) -> str:
    if custom is None:
        return str(_environment().get_template(base).render(context))
    advice = f'Begin the template with {{% extends "{base}" %}} and fill in its blocks.'
    try:
        script: str = _environment().from_string(custom).render(context)
    except Exception as error:  # A template is a program, and may raise anything.
        line = getattr(error, "lineno", None)
        where = f" in line {line}" if line else ""
        raise UsageError(f"The template has an error{where}: {error}. {advice}") from None
    if "HPCDISPATCH_JOB=" not in script or "--serialized-runner-kwargs" not in script:
        raise UsageError(f"The template's script starts no runner. {advice}")
    return script
