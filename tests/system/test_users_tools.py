"""The user's own shell, package manager and engine settings do not break a run."""

import os
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import cli_argv, finished, results, script, shadow, squares, start

MODULE = "module() { export LOADED=$2; }\n"
CONDA = "conda() { [[ $1 == activate ]] && export LOADED=$2; }\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def run_setup(line):
    """What the line has loaded, in a job's script that runs with a bare environment."""
    show = ["bash", "-c", 'echo "$LOADED" > loaded']
    write("job.sh", hd.Local(setup=line, python=show).job_script())
    start("env", "-i", f"HOME={Path.cwd()}", "PATH=/usr/bin:/bin", "bash", "job.sh").communicate()
    return Path("loaded").read_text().strip() if Path("loaded").exists() else None


@pytest.mark.quick
@pytest.mark.parametrize("profile", [".bash_profile", ".bash_login", ".profile"])
def test_module_is_found_in_each_profile_of_a_login_shell(profile):
    write(profile, MODULE)
    assert run_setup("module load gcc") == "gcc"


@pytest.mark.quick
def test_module_is_found_where_only_another_kind_of_shell_sets_it_up(monkeypatch, folder):
    write("lmod/init/bash", MODULE)
    monkeypatch.setenv("MODULESHOME", f"{folder}/lmod")
    assert run_setup("module load gcc") == "gcc"


@pytest.mark.quick
def test_conda_activates_as_in_the_users_shell(monkeypatch, folder):
    write("my conda/etc/profile.d/conda.sh", CONDA)
    monkeypatch.setenv("CONDA_EXE", f"{folder}/my conda/bin/conda")
    assert run_setup("conda activate sim") == "sim"


@pytest.mark.quick
def test_micromamba_activates_where_only_its_hook_was_run():
    shadow("micromamba", f"[[ $2 == hook ]] && echo '{CONDA.replace('conda', 'micromamba')}'")
    assert run_setup("micromamba activate sim") == "sim"


@pytest.mark.quick
def test_a_command_that_setup_lacks_comes_with_the_cure():
    assert run_setup("no-such-module load gcc") is None
    [log] = Path("run/jobs").glob("*/log")
    assert "Begin setup with the line that defines that command" in log.read_text()


def test_the_users_dask_configuration_is_not_a_dispatchers(monkeypatch):
    preloads = "{worker: {preload: [numpy]}, scheduler: {preload: [nothing]}}"
    write("config/dask/mine.yaml", f"temporary-directory: /proc/no\ndistributed: {preloads}")
    write("config/dask/torn.yaml", "{")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__CIPHERS", "none-such")
    with hd.Dispatcher("run", hd.Local(cores=1), max_failed_jobs=0) as d:
        assert d.submit(os.getenv, "DASK_CONFIG").result() == os.environ["DASK_CONFIG"]


def test_ray_works_under_uv_run(ray):
    # Ray knows uv by the command line of an ancestor.
    write("run", '"$@"; exit\n')
    line = cli_argv("submit out WORK:square --grid i=0:2 --scheduler local --backend ray")
    finished(start("bash", "-c", 'exec -a uv bash run "$@"', "-", *line))
    assert results("out") == squares(3)


AMD = """
import ray, hpcdispatch as hd
from ray._private.accelerators.amd_gpu import AMDGPUAcceleratorManager as amd
# Finding no AMD GPU here, an older Ray would empty CUDA's variable and then refuse the mismatch.
env = {"ROCR_VISIBLE_DEVICES": "2,3", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
scheduler = hd.Local(cores=1, env=env)
with hd.Cluster("run", scheduler, backend="ray", jobs=1) as cluster:
    cluster.connect()
    print(ray.get(ray.remote(lambda: amd.get_current_process_visible_accelerator_ids()).remote()))
"""


def test_rays_code_for_amd_gpus_accepts_the_variables_that_slurm_sets(ray):
    assert "['0', '1']" in finished(script(AMD)).stdout
