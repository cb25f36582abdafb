"""Prints a site's dask-jobqueue configuration as our options, and the keys that have none."""

from __future__ import annotations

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
        options["directives"] = [f"-l {spec}", *options.get("directives", [])]
        options["skip_directives"] = ["-l select", *options.get("skip_directives", [])]
    for key, value in given.pop("scheduler-options", {}).items():
        if key == "interface":
            options["head_interface"] = value
        else:
            given[f"scheduler-options.{key}"] = value
    if re.fullmatch(r"#!.*\bbash", str(given.get("shebang"))):
        del given["shebang"]
    return options, sorted(given)


def _walltime(kind: str, value: object) -> object:
    """Short forms, as the batch system reads them. YAML makes seconds of an unquoted 12:00:00."""
    if kind == "slurm" and (days := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?", str(value))):
        return f"{days[1]}d{days[2]}h{days[3] or 0}m"
    if short := re.fullmatch(r"(\d+):(\d+)", str(value)):
        return f"{short[1]}m{short[2]}s"
    if str(value).isdecimal() and (kind == "pbs" or isinstance(value, str)):
        return f"{value}{'m' if kind == 'slurm' else 's'}"
    return value


if __name__ == "__main__":
    try:
        print(json.dumps(translate(sys.argv[1]), default=str))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
