"""Job scripts, as a real Slurm reads them."""

import os
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import output_of


def test_a_template_of_ones_own(slurm):
    Path("mine.j2").write_text(
        '{% extends "slurm.sh.j2" %}\n'
        "{% block prepare %}{{ super() }}export FROM_TEMPLATE={{ scheduler.cores }}\n{% endblock %}"
    )
    with hd.Dispatcher("run", slurm.scheduler(template="mine.j2")) as d:
        assert d.submit(lambda: os.environ["FROM_TEMPLATE"]).result() == "1"
    for template, complaint in [("{{ nope }}\n", "nope"), ("#!/bin/bash\n", "starts no runner")]:
        with pytest.raises(hd.DispatchError, match=complaint):
            hd.SLURM(template=template).job_script()


@pytest.mark.parametrize("kind", [hd.SLURM, hd.PBS])
def test_a_template_that_replaces_prepare_loses_none_of_our_lines(kind):
    plain = kind(nodes=2)
    template = f'{{% extends "{kind.kind}.sh.j2" %}}\n{{% block prepare %}}mine\n{{% endblock %}}'
    assert kind(nodes=2, template=template).job_script().replace("mine\n", "") == plain.job_script()


def test_real_sbatch_reads_an_awkward_value_as_given(own_slurm):
    account = "a b\"c\\d#e$f'"
    Path("job.sh").write_text(hd.SLURM(account=account).job_script())
    job = output_of("sbatch", "--parsable", "--hold", "job.sh").strip()
    assert own_slurm.command("squeue", "-h", f"-j{job}", "-o%a") == f"{account}\n"
    own_slurm.cancel(job)
