"""Prints a site's dask-jobqueue configuration as our options, and the keys that have none."""

import json
import math
import re
import sys
from importlib import resources
from typing import Any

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


def translate(kind: str) -> tuple[dict[str, Any], list[str]]:
    from dask.utils import parse_bytes

    settings, defaults = read_settings(kind)
    given = {key: value for key, value in settings.items() if value != defaults.get(key)}
    if not given:
        return {}, []
    options = {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    options["walltime"] = _walltime(kind, given.pop("walltime", settings["walltime"]))
    if memory := given.pop("memory", None):
        options["memory"] = f"{math.ceil(parse_bytes(memory) / 2**20)}M"
    if memory := given.pop("job-mem", None):
        options["memory"] = f"{memory}M" if str(memory).isdecimal() else memory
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
    return options, sorted(given)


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


def _walltime(kind: str, value: object) -> object:
    """The walltime in our terms, reading short forms as the batch system does."""
    if kind == "slurm" and (days := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?", str(value))):
        return f"{days[1]}d{days[2]}h{days[3] or 0}m"
    if short := re.fullmatch(r"(\d+):(\d+)", str(value)):
        return f"{short[1]}m{short[2]}s"
    if str(value).isdecimal():
        return f"{value}{'m' if kind == 'slurm' else 's'}"
    return value


if __name__ == "__main__":
    try:
        print(json.dumps(translate(sys.argv[1]), default=str))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
