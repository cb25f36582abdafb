"""Small MPI programs, several at once in one job."""

import os
import subprocess
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import is_gone, needs, wait_for

PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    int one = 1, ranks;
    MPI_Init(0, 0);
    MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d %s %s\n", ranks, getenv("OMP_NUM_THREADS"), getenv("SLURMD_NODENAME"));
    return MPI_Finalize();
}
"""
CPUS = "grep Cpus_allowed_list /proc/self/status"


@pytest.fixture
def open_mpi(monkeypatch):
    needs("mpirun.openmpi", package="openmpi-bin")
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")


def test_each_launcher_keeps_its_ranks_on_the_node_of_its_task(own_slurm, open_mpi):
    Path("app.c").write_text(PROGRAM)
    for kind, package in {"openmpi": "libopenmpi-dev", "mpich": "libmpich-dev"}.items():
        needs(f"mpicc.{kind}", package)
        subprocess.run([f"mpicc.{kind}", "app.c", "-o", kind], check=True)
    launches = [
        "mpirun.openmpi -np 4 ./openmpi",
        "mpiexec.mpich -n {cores} ./mpich",
        "srun --mpi=pmix -n 4 ./openmpi",
        "srun --mpi=pmi2 -n 4 ./mpich",
    ]
    # None ends before all have run, so each needs its own half of a node.
    together = "touch done.$$; until (( $(ls done.* | wc -l) == 4 )); do sleep 0.1; done"
    with hd.Dispatcher("run", own_slurm.scheduler(nodes=2, cores=8, max_jobs=1)) as d:
        view = d.options(cores=4, time_limit="4m")
        lines = (f"{launch}; echo 4 1 $SLURMD_NODENAME; {together}" for launch in launches)
        futures = [view.submit(hd.Command(line)) for line in lines]
        printed = [future.result().stdout.splitlines() for future in futures]
    assert [(len(lines), len({*lines})) for lines in printed] == [(5, 1)] * 4


def test_ranks_stay_on_their_tasks_cpus_and_end_with_it(own_slurm, open_mpi):
    cores = len(os.sched_getaffinity(0))
    with hd.Dispatcher("run", own_slurm.scheduler(cores=min(cores, 32))) as d:
        line = f"{CPUS}; srun {CPUS}; mpirun.openmpi {CPUS}; sleep 1"
        for result in d.parameter_sweep(hd.Command(line), {"i": range(2)}):
            own, *launched = result.stdout.splitlines()
            assert launched == [own, own]
        future = d.submit(hd.Command("srun bash -c 'echo $$ >new; mv new pid; exec sleep 1000'"))
        wait_for(Path("pid").exists)
        d.options(name="other").submit(hd.Command("until [ -e go ]; do sleep 0.1; done"))
        d.cancel("srun")
        try:
            wait_for(lambda: is_gone(int(Path("pid").read_text())), timeout=60)
        finally:
            Path("go").touch()
        assert future.cancelled()


def test_a_task_under_pbs_has_a_node_file_of_its_own(pbs, open_mpi):
    with hd.Dispatcher("run", pbs.scheduler(nodes=2, cores=4, max_jobs=1)) as d:
        line = "echo $NCPUS $(wc -l <$PBS_NODEFILE)"
        line += " $(mpirun.openmpi echo x) $(mpiexec.mpich -n 3 echo y)"
        assert d.options(cores=3).submit(hd.Command(line)).result().stdout == "3 3 x x x y y y\n"


def test_a_step_ends_with_its_command_and_a_job_that_it_submits_is_a_job_of_its_own(own_slurm):
    child = "--wait --output=child --wrap 'echo $TMPDIR; env | grep -E \"MCA_ras|HYDRA|slots\"'"
    step = "srun bash -c 'echo $$ >new; mv new pid; exec sleep 1000' &"
    with hd.Dispatcher("run", own_slurm.scheduler()) as d:
        line = f"{step} sbatch {child} || true; until [ -e pid ]; do sleep 0.1; done"
        d.submit(hd.Command(line)).result()
        wait_for(lambda: is_gone(int(Path("pid").read_text())), timeout=60)
    [folder] = Path("child").read_text().splitlines()
    assert Path(folder).is_dir()
