"""A task gives what the direct call gives, before an edit and after it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest

from answer_cases import NEW, ON_A_CLUSTER, TABLES
from helpers import needs
from laptop import RUN

OPENING = """
import contextlib, ctypes, functools, glob, importlib, json, os, runpy, subprocess, sys
from pathlib import Path
import numpy as np, hpcdispatch as hd
sys.path.append(os.path.abspath("site-packages"))
pending, RUN = {}, os.getenv("RUN")

def open_run():
    return hd.Dispatcher(RUN, hd.Local(cores=1), on_code_change=os.environ["ON"])

def check(title, options, wanted, function, *args, **kwargs):
    if not d:
        pending[title] = repr(wanted() if wanted else function(*args, **kwargs))
        return
    try:
        future = d.options(**options).submit(function, *args, **kwargs)
    except hd.CodeChangedError as error:
        pending[title] = str(error)
    else:
        pending[title] = future, future.done(), wanted or (lambda: function(*args, **kwargs))
"""
CLOSING = """
for title, entry in pending.items():
    if not isinstance(entry, str):
        future, is_reused, direct = entry
        got = future.exception() or future.result()
        wanted = repr(direct()) if RUN == "run" or title in OF_THE_PROCESS else None
        pending[title] = {"is_reused": is_reused, "got": repr(got), "wanted": wanted}
print(json.dumps(pending))
"""


def version(text, is_edited):
    return re.sub(r"<<(?!<)([^<|]*)\|(.*?)>>", lambda found: found[1 + is_edited], text)


def write_project(cases, is_edited, is_written=lambda name: True):
    """Every file is written again, so each has been touched."""
    shutil.rmtree("site-packages", ignore_errors=True)
    Path("deleted.txt").unlink(missing_ok=True)
    of_the_process = [title for title, case in cases.items() if case.is_of_the_process]
    lines = [
        OPENING,
        f"OF_THE_PROCESS = {of_the_process}",
        *(case.script for case in cases.values()),
    ]
    lines.append("with open_run() if RUN else contextlib.nullcontext() as d:")
    for title, case in cases.items():
        wanted = f"lambda: {case.wanted}" if case.wanted else None
        lines.append(f"    check({title!r}, dict({case.options}), {wanted}, {case.call})")
    files = {name: text for case in cases.values() for name, text in case.files.items()}
    for name, text in {**files, "script.py": "\n".join([*lines, CLOSING])}.items():
        if not is_written(path := Path(version(name, is_edited))):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(version(text, is_edited))
        path.chmod(0o755)
        if path.suffix == ".c":
            needs("gcc")
            include = f"-I{sysconfig.get_path('include')}"
            compiler = ["gcc", "-shared", "-fPIC", include, path, "-o", path.with_suffix(".so")]
            subprocess.run(compiler, check=True)


def variables_of(cases, is_edited):
    return {
        version(name, is_edited): version(value, is_edited)
        for case in cases.values()
        for name, value in case.variables.items()
    }


def run_script(is_edited, **variables):
    argv = [sys.executable, "-B", "script.py", "--scale", version("<<5|7>>", is_edited)]
    done = subprocess.run(argv, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class ProjectHere:
    def __init__(self, cases):
        self.cases = cases

    def write(self, is_edited):
        self.is_edited = is_edited
        write_project(self.cases, is_edited)

    def run(self, policy):
        variables = variables_of(self.cases, self.is_edited)
        return run_script(self.is_edited, **variables, RUN="run", ON=policy)


class ProjectOverSsh:
    """The laptop's data and variables never change. Direct calls are made on the cluster."""

    def __init__(self, cases, cluster, monkeypatch):
        self.cases = {t: replace(c, **ON_A_CLUSTER.get(t, {})) for t, c in cases.items()}
        self._cluster, self._monkeypatch = cluster, monkeypatch
        cluster.export(PATH=f"{cluster.home}/project/bin:{Path(sys.executable).parent}:/bin")
        write_project(self.cases, is_edited=False)

    def write(self, is_edited):
        self._is_edited, cluster = is_edited, self._cluster
        imported = " ".join(case.script + case.call for case in self.cases.values())

        def is_code(path):
            is_module = path.suffix == ".py" and (len(path.parts) == 1 or str(path) in imported)
            is_imported = path.name in ("loaded.json", "mapped.bin", ".netrc")
            return (
                is_module or is_imported or path.suffix == ".c" or path.parts[0] == "site-packages"
            )

        write_project(self.cases, is_edited, is_code)
        with self._monkeypatch.context() as patch:
            patch.chdir(cluster.files / "project")
            write_project(self.cases, is_edited)
        cluster.export(**variables_of(self.cases, is_edited))
        self._wanted = json.loads(
            cluster.shell(version("python -B script.py --scale <<5|7>>", is_edited))
        )

    def run(self, policy):
        laptops = dict.fromkeys(variables_of(self.cases, False), "the laptop's")
        found = run_script(self._is_edited, **laptops, RUN=RUN, ON=policy)
        for title, each in found.items():
            if not isinstance(each, str):
                each["wanted"] = each["wanted"] or self._wanted[title]
        return found


def check_answers(found):
    answered = {title: each for title, each in found.items() if not isinstance(each, str)}
    wrong = {title: each for title, each in answered.items() if each["got"] != each["wanted"]}
    assert not wrong, json.dumps(wrong, indent=1)


def is_met_rightly(case, found):
    if case.named in (None, NEW):
        return not isinstance(found, str) and found["is_reused"] == (case.named is None)
    return isinstance(found, str) and case.named in found.partition("stored: ")[2]


@pytest.mark.parametrize("table", TABLES)
def test_each_kind_against_the_direct_call(table, run, request, monkeypatch):
    project = ProjectHere(TABLES[table])
    if run == RUN:
        project = ProjectOverSsh(TABLES[table], request.getfixturevalue("cluster"), monkeypatch)
    cases = project.cases
    project.write(is_edited=False)
    check_answers(project.run("error"))

    project.write(is_edited=True)
    found = project.run("error")
    unexpected = {t: each for t, each in found.items() if not is_met_rightly(cases[t], each)}
    assert not unexpected, json.dumps(unexpected, indent=1)
    check_answers(found)

    found = project.run("rerun")
    check_answers(found)
    redone = {title for title, each in found.items() if not each["is_reused"]}
    assert redone == {title for title, case in cases.items() if case.named not in (None, NEW)}
