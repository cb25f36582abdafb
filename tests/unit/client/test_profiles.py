"""Profiles, and a site's dask-jobqueue configuration."""

import re
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import here, refusal

PREVIEW = "submit run WORK:square --grid i=1 --dry-run"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_flags_outrank_the_project_and_that_outranks_the_user(monkeypatch):
    user = '[default]\nscheduler = "slurm"\naccount = "user"\nqos = "user"\nqueue = "user"'
    write("config/hpcdispatch/profiles.toml", user)
    write("hpcdispatch.toml", '\ufeff[default]\r\nqos = "project"\r\npartition = "project"\r\n')
    Path("deeper").mkdir()
    monkeypatch.chdir("deeper")
    script = here(f"{PREVIEW} --queue flag").stdout
    assert {"--account=user", "--qos=project", "--partition=flag"} <= {*script.split()}
    assert "user" not in here(f"{PREVIEW} --scheduler pbs").stdout.partition("#PBS -o")[0]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[gpus]", "Did you mean 'gpus'?"),
        ('[gpu]\nwaltime = "1h"', "Did you mean 'walltime'?"),
        ("[gpu]\nwalltime = 30", "hpcdispatch.toml: walltime=30 is ambiguous"),
        ("[gpu]\nwalltime = 4h", "line 2"),
        ('[gpu]\nscheduler = "slrum"', "Did you mean 'slurm'?"),
        ('[gpu]\nscheduler = "pbs"\nqos = "long"', "PBS has no option 'qos'"),
        ("cores = 2", "is in no profile"),
    ],
)
def test_a_bad_profile_is_refused(text, complaint):
    write("hpcdispatch.toml", text)
    assert complaint in refusal(f"{PREVIEW} --profile gpu")


JOBQUEUE = """
jobqueue:
  slurm:
    cores: 8
    processes: 4
    memory: 16GiB
    walltime: '90'
    queue: wide
    local-directory: /scratch
    job-script-prologue: [module load python]
    job-extra-directives: [--qos=long]
    scheduler-options: {dashboard_address: ':1'}
  pbs:
    cores: 36
    memory: 109GB
    resource-spec: select=1:ncpus=36:mem=109GB
"""


def test_a_sites_jobqueue_configuration_is_carried_over_or_named(monkeypatch):
    write("config/dask/site.yaml", JOBQUEUE)
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__ACCOUNT", "ab12")
    slurm = here(f"{PREVIEW} --profile jobqueue:slurm")
    header = "--cpus-per-task=8 --mem=16384M --time=0-01:30:00 --partition=wide --qos=long"
    assert {*header.split(), "--account=ab12"} <= {*slurm.stdout.split()}
    assert "\nmodule load python\n" in slurm.stdout
    assert "local-directory, processes, scheduler-options.dashboard_address" in slurm.stderr
    pbs = here(f"{PREVIEW} --profile jobqueue:pbs --nodes 2").stdout
    assert [word for word in pbs.split() if "select=" in word] == ["select=2:ncpus=36:mem=111616mb"]
    assert "walltime=00:30:00" in pbs


def test_what_a_resource_spec_outranks_is_named():
    write(
        "config/dask/site.yaml", JOBQUEUE.replace("select=1:ncpus=36:mem=109GB", "nodes=1:ppn=24")
    )
    pbs = here(f"{PREVIEW} --profile jobqueue:pbs")
    assert "select=1:ncpus=24" in pbs.stdout.split()
    assert "memory" in pbs.stderr


@pytest.mark.parametrize(
    ("kind", "setting", "shown", "told"),
    [
        ("slurm", "account: ''", "--cpus-per-task=4", ""),
        ("slurm", "job-extra: {}, scheduler-options: null, account: 12", "--account=12", ""),
        ("slurm", "job-extra-directives: ['--time=02:00:00', '']", "--time=0-02:00:00", ""),
        ("slurm", "job-extra: ['--mem-per-cpu=1G', '-N 2']", "--ntasks=2", ""),
        ("slurm", "job-extra-directives: [--requeue, -J me]", "--no-requeue", "--requeue, -J me"),
        ("slurm", "walltime: 12:00:00", "--time=0-12:00:00", "as the number 43200"),
        ("slurm", "walltime: 90", "--time=0-01:30:00", ""),
        ("slurm", "walltime: null, job-mem: 0", "--mem=0", ""),
        ("pbs", "walltime: 1:30:00", "walltime=01:30:00", "put it in quotes"),
        ("pbs", "job-extra-directives: ['-l walltime=2:00:00', -r y]", "walltime=02:00:00", "-r y"),
        ("pbs", "resource-spec: 'ncpus=4,mem=8GB', queue: ''", "ncpus=4,mem=8GB", ""),
    ],
)
def test_what_dask_jobqueue_accepts_is_accepted(kind, setting, shown, told):
    write("config/dask/site.yaml", f"jobqueue: {{{kind}: {{cores: 4, memory: 8GB, {setting}}}}}")
    preview = here(f"{PREVIEW} --profile jobqueue:{kind}")
    assert shown in preview.stdout.split()
    assert told in preview.stderr
    assert len(re.findall(r"--time=|walltime=", preview.stdout)) == ("null, job" not in setting)


def test_a_flag_outranks_a_walltime_among_dask_jobqueues_directives():
    write("config/dask/site.yaml", JOBQUEUE.replace("--qos=long", "-t 120"))
    assert "--time=0-04:00:00" in here(f"{PREVIEW} --profile jobqueue:slurm --walltime 4h").stdout


def test_a_profile_need_only_be_valid_together_with_the_flags():
    write("hpcdispatch.toml", '[default]\nscheduler = "slurm"\nranks_per_node = 4')
    assert "--cpus-per-task=8" in here(f"{PREVIEW} --cores 32").stdout
    assert "cannot be shared evenly" in refusal(PREVIEW)


def test_a_cluster_takes_its_backend_from_a_profile():
    write("hpcdispatch.toml", '[mine]\nscheduler = "local"\nbackend = "ray"')
    with pytest.raises(ValueError, match="it is for Dask"):
        hd.Cluster("run", "mine", processes=1)
