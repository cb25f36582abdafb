"""A task gives what the direct call gives, before an edit and after it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from answer_cases import NEW, TABLES
from helpers import needs

OPENING = """
import ctypes, functools, glob, importlib, json, os, runpy, subprocess, sys
from pathlib import Path
import numpy as np, hpcdispatch as hd
sys.path.append(os.path.abspath("site-packages"))
pending = {}

def check(title, options, wanted, function, *args, **kwargs):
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
        pending[title] = {"is_reused": is_reused, "got": repr(got), "wanted": repr(direct())}
print(json.dumps(pending))
"""


def version(text, is_edited):
    return re.sub(r"<<(?!<)([^<|]*)\|(.*?)>>", lambda found: found[1 + is_edited], text)


def write_project(cases, is_edited):
    """Every file is written again, so each has been touched."""
    shutil.rmtree("site-packages", ignore_errors=True)
    Path("deleted.txt").unlink(missing_ok=True)
    lines = [OPENING, *(case.script for case in cases.values())]
    lines.append(
        'with hd.Dispatcher("run", hd.Local(cores=1), on_code_change=os.environ["ON"]) as d:'
    )
    for title, case in cases.items():
        wanted = f"lambda: {case.wanted}" if case.wanted else None
        lines.append(f"    check({title!r}, dict({case.options}), {wanted}, {case.call})")
    files = {name: text for case in cases.values() for name, text in case.files.items()}
    for name, text in {**files, "script.py": "\n".join([*lines, CLOSING])}.items():
        path = Path(version(name, is_edited))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(version(text, is_edited))
        path.chmod(0o755)
        if path.suffix == ".c":
            needs("gcc")
            include = f"-I{sysconfig.get_path('include')}"
            compiler = ["gcc", "-shared", "-fPIC", include, path, "-o", path.with_suffix(".so")]
            subprocess.run(compiler, check=True)


def run_project(cases, is_edited, policy):
    variables = {
        version(name, is_edited): version(value, is_edited)
        for case in cases.values()
        for name, value in case.variables.items()
    }
    argv = [sys.executable, "-B", "script.py", "--scale", version("<<5|7>>", is_edited)]
    environment = {**os.environ, **variables, "ON": policy}
    done = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check_answers(found):
    answered = {title: each for title, each in found.items() if not isinstance(each, str)}
    wrong = {title: each for title, each in answered.items() if each["got"] != each["wanted"]}
    assert not wrong, json.dumps(wrong, indent=1)


def is_met_rightly(case, found):
    if case.named in (None, NEW):
        return not isinstance(found, str) and found["is_reused"] == (case.named is None)
    return isinstance(found, str) and case.named in found.partition("stored: ")[2]


@pytest.mark.parametrize("table", TABLES)
def test_each_kind_against_the_direct_call(table):
    cases = TABLES[table]
    write_project(cases, is_edited=False)
    check_answers(run_project(cases, False, "error"))

    write_project(cases, is_edited=True)
    found = run_project(cases, True, "error")
    unexpected = {t: each for t, each in found.items() if not is_met_rightly(cases[t], each)}
    assert not unexpected, json.dumps(unexpected, indent=1)
    check_answers(found)

    found = run_project(cases, True, "rerun")
    check_answers(found)
    redone = {title for title, each in found.items() if not each["is_reused"]}
    assert redone == {title for title, case in cases.items() if case.named not in (None, NEW)}
