"""A batch system, added as docs/internals/development.md says: one module and one template."""

import shutil
from pathlib import Path

from helpers import TESTS, cli, results, shadow, squares

MODULE = """
from hpcdispatch.journal.records import JobState
from hpcdispatch.options import Option, line, optional
from hpcdispatch.schedulers.batch import BatchScheduler, Directive
from hpcdispatch.schedulers.commands import Commands
from hpcdispatch.schedulers.queue import FORGOTTEN, Report, Submitted


class Toy(BatchScheduler):
    colour = Option(optional(line), None, "The colour of the nodes.")
    kind, base_template, submit_command = "toy", "toy.sh.j2", "toysub"

    def own_directives(self, directory):
        yield Directive(f"-colour {self.colour}", ("colour",))

    @staticmethod
    def settings_in(directive):
        return {directive.split()[0]}

    def open_queue(self, directory, environ):
        return ToyQueue(Commands([], environ))


class ToyQueue:
    def __init__(self, commands):
        self.run = commands.run

    def submit(self, name, script, after, avoid):
        return Submitted(self.run("toysub", name, stdin=script).stdout.strip())

    def try_submit(self, script):
        pass

    def find(self, name):
        return None

    def poll(self, ids):
        live = self.run("toystat", *ids).stdout.split()
        return {id_: Report(JobState.RUNNING) if id_ in live else FORGOTTEN for id_ in ids}

    def cancel(self, ids):
        self.run("kill", *ids)
"""
TEMPLATE = """{% extends "batch.sh.j2" %}
{% block header %}
{% for directive in directives %}
#TOY {{ directive }}
{% endfor %}
{% endblock %}
{% block job_id %}$${% endblock %}
{% block is_one_node %}true{% endblock %}
"""


def test_a_module_and_a_template_are_enough(monkeypatch):
    for folder in ("hpcdispatch", "job_templates"):
        shutil.copytree(TESTS.parent / folder, f"site-packages/{folder}")
    Path("site-packages/hpcdispatch/schedulers/toy.py").write_text(MODULE)
    Path("site-packages/job_templates/toy.sh.j2").write_text(TEMPLATE)
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()))
    # A child of init, so that it outlives the command as a real job would.
    start = "setsid --fork bash -c 'echo $$; exec bash \"$0\" &>/dev/null' $1.sh"
    shadow("toysub", f"cat >$1.sh; {start} | head -n 1")
    shadow("toystat", 'for id; do grep -qs "^State:.[^Z]" /proc/$id/status && echo $id; done')
    cli("submit run WORK:square --grid i=0:4 --scheduler toy --colour blue --max-jobs 1")
    assert results() == squares(5)
    [script] = Path("run/jobs").glob("*/script.sh")
    assert "#TOY -colour blue" in script.read_text()
