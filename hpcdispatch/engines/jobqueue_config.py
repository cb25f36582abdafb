"""Prints a site's dask-jobqueue configuration as our options, and what to tell of the rest."""

import json
import math
import os
import re
import sys
from importlib import resources
from pathlib import Path
from typing import Any

from hpcdispatch.units import read_clock

#: Of two keys for one option, dask-jobqueue takes the later.
_RENAMED = {
    "cores": "cores",
    "job-cpu": "cores",
    "queue": "queue",
    "project": "account",
    "account": "account",
    "interface": "interface",
    "python": "python",
    "env-extra": "setup",
    "job-script-prologue": "setup",
    "job-extra": "directives",
    "job-extra-directives": "directives",
    "header-skip": "skip_directives",
    "job-directives-skip": "skip_directives",
}


def read_settings(kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """All the settings for a batch system, and the package's defaults."""
    import dask.config
    import yaml

    # Importing the package, as this does, gives Dask's loader the defaults.
    defaults = yaml.safe_load((resources.files("dask_jobqueue") / "jobqueue.yaml").read_text())
    settings = dask.config.get(f"jobqueue.{kind}")
    return {key.replace("_", "-"): v for key, v in settings.items()}, defaults["jobqueue"][kind]


def translate(kind: str) -> tuple[dict[str, Any], list[str], str]:
    """The options, the keys that have none, and a warning."""
    from dask.utils import parse_bytes

    settings, defaults = read_settings(kind)
    given = {key: value for key, value in settings.items() if value and value != defaults.get(key)}
    if not given:
        return {}, [], ""
    options = {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    for name in options.keys() & {"setup", "directives", "skip_directives"}:
        items = [options[name]] if isinstance(options[name], str) else options[name]
        options[name] = [str(item) for item in items if item and str(item).strip()]
    if "python" in options:  # There, a shell reads it.
        options["python"] = os.path.expandvars(options["python"])
    given.pop("walltime", None)
    options["walltime"], warning = _as_typed(settings["walltime"])
    if memory := given.pop("memory", None):
        options["memory"] = f"{math.ceil(parse_bytes(memory) / 2**20)}M"
    if memory := given.pop("job-mem", None):
        options["memory"] = f"{memory}M" if str(memory).isdecimal() else memory
    if str(settings.get("job-mem")) == "0":  # All of the node's.
        options |= {"memory": None, "directives": ["--mem=0", *options.get("directives", [])]}
    if spec := given.pop("resource-spec", None):
        outranked = {name: options.pop(name) for name in ("cores", "memory") if name in options}
        options = _with_resource_spec(options, spec)
        given |= {name: value for name, value in outranked.items() if name not in options}
    for key, value in given.pop("scheduler-options", {}).items():
        if key == "interface":
            options["head_interface"] = value
        else:
            given[f"scheduler-options.{key}"] = value
    if re.fullmatch(r"#!.*\bbash", str(given.get("shebang"))):
        del given["shebang"]
    return options, sorted(given), warning


def _with_resource_spec(options: dict[str, Any], spec: str) -> dict[str, Any]:
    """A plain `select` becomes options, so that flags can change it."""
    spec = re.sub(r"^nodes=(\d+):ppn=(\d+)$", r"select=\1:ncpus=\2", spec)
    if not (select := re.fullmatch(r"select=(\d+)((?::\w+=[\w.-]+)*)", spec)):
        return options | {"directives": [f"-l {spec}", *options.get("directives", [])]}
    chunk = dict(part.split("=") for part in select[2].split(":")[1:])
    names = {"ncpus": "cores", "mem": "memory", "ngpus": "gpus", "mpiprocs": "ranks_per_node"}
    options |= {ours: chunk.pop(theirs) for theirs, ours in names.items() if theirs in chunk}
    rest = ":".join(f"{name}={value}" for name, value in chunk.items())
    return options | {"nodes": select[1], "chunk": rest or None}


def _as_typed(walltime: object) -> tuple[str | None, str]:
    """The walltime as its file has it, and a warning if YAML has made a number of that."""
    import dask.config

    for path, _ in dask.config.collect_yaml(dask.config.paths, return_paths=True):
        text = Path(path).read_text(errors="replace")
        for typed in re.findall(r"\bwalltime\W?\s*:\s*(\d+(?::\d+)+)", text):
            if read_clock(typed) == walltime:
                return typed, (
                    f"In {path}, YAML reads the walltime {typed} as the number {walltime}. It is "
                    f"taken as {typed} here. For dask-jobqueue's own sake, put it in quotes."
                )
    return None if walltime in (None, "") else str(walltime), ""


if __name__ == "__main__":
    try:
        print(json.dumps(translate(sys.argv[1]), default=str))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
