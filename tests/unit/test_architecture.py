"""The rules of docs/internals/development.md that the import check cannot see."""

import ast
import re

import pytest

from hpcdispatch.engines.messages import Reply, Request
from hpcdispatch.journal import records

from helpers import TESTS

PACKAGE = TESTS.parent / "hpcdispatch"
TREES = {str(p.relative_to(PACKAGE)): ast.parse(p.read_text()) for p in PACKAGE.rglob("*.py")}


def attributes(tree):
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def defined_in(tree):
    names = {node.attr for node in attributes(tree) if type(node.ctx) is ast.Store and is_own(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and type(node.ctx) is ast.Store:
            names.add(node.id)
    return names


def test_no_file_uses_the_private_names_of_another():
    defined = {file: defined_in(tree) for file, tree in TREES.items()}
    private = {name for names in defined.values() for name in names if re.match("_[^_]", name)}
    private -= {"_name", "_fields"}  # ctypes and named tuples have these too, which we read.
    found = []
    for file, tree in TREES.items():
        used = {node.attr for node in attributes(tree) if not is_own(node)}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hpcdispatch"):
                used |= {alias.name for alias in node.names}
        found += [(file, name) for name in used & private - defined[file]]
    assert found == []


@pytest.mark.parametrize(
    ("file", "name"),
    [("manager/core/jobs/lifecycle.py", "TrackedJob"), ("manager/core/tasks/nodes.py", "Node")],
)
def test_only_its_own_methods_write_the_fields_of_a_job_or_a_node(file, name):
    [kind] = [node for node in TREES[file].body if getattr(node, "name", None) == name]
    fields = {node.attr for node in attributes(kind) if type(node.ctx) is ast.Store}
    changes = r"\[.*\] [|+-]?=| [|+-]?=|\.(add|append|clear|discard|pop|remove|take|update)\("
    write = re.compile(rf"\b(job|own|node|master|each|[jn])\.({'|'.join(fields)})({changes})(?!=)")
    lines = (line for file in TREES if "manager/" in file for line in source_lines(file))
    assert [line for line in lines if write.search(line)] == []


def source_lines(file):
    return ast.unparse(TREES[file]).splitlines()


def test_only_the_schedulers_know_their_commands_and_variables():
    words = re.compile(r"\b(sbatch|squeue|scancel|scontrol|qsub|qstat|qdel)\b|\b(SLURM|PBS)_")
    outside = (file for file in TREES if not file.startswith("schedulers/"))
    assert [line for file in outside for line in source_lines(file) if words.search(line)] == []


def test_the_tags_of_records_are_those_on_disk():
    tags = {kind.__struct_config__.tag for kind in records.Record.__subclasses__()}
    assert tags == set(
        """Accepted Added Asked Beat Began Brake Checkpointed Closed Departed Feeding Hello Job Kept
        Leaving Left Notice Observed Opened Ordered Outcome Replaced Returned Running Scaled SetBack
        Stopped Submission Took Withdrawn CodeSeen Host Idle Lost NameStopped Resized
        Refusal Origin Redone EndAnnounced Blocked""".split()  # noqa: SIM905
    )


def test_the_fields_of_an_exchange_keep_their_names_on_the_wire():
    sent = " ".join(Request.__struct_encode_fields__ + Reply.__struct_encode_fields__)
    assert sent == (
        "number offset patience interval submissions work drop dismiss time_limit warn "
        "journal room spare time_left is_early rendezvous room_by_depth"
    )
