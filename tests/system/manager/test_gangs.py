"""Tasks that span a job: `ranks` and `whole_job`."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, needs, results, start_cli, wait_for

COUNTER = r"""
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static volatile sig_atomic_t warned;
static void warn(int number) { warned = 1; }

/* Adds up the ranks. The first time it goes on until all are warned, and leaves a file. */
int main(void) {
    int rank, sum, all_warned = access("saved", F_OK) == 0, is_first = !all_warned;
    MPI_Init(0, 0);
    signal(SIGTERM, warn);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) fclose(fopen("begun", "w"));
    while (!all_warned) {
        usleep(200000);
        int mine = warned;
        MPI_Allreduce(&mine, &all_warned, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    }
    if (!rank && is_first) fclose(fopen("saved", "w"));
    if (!rank && !is_first) printf("%d\n", sum);
    return MPI_Finalize();
}
"""


def meet():
    """Each rank tells rank 0 its variables, which works only if all run at once."""
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "HPCDISPATCH_RANK"
    told, task = " ".join(os.environ[name] for name in names), hd.current_task()
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if task.rank == 0:
        with socket.create_server(address) as server:
            return [told, *sorted(server.accept()[0].recv(99).decode() for _ in range(3))]
    while True:
        with suppress(ConnectionRefusedError), socket.create_connection(address) as connection:
            return connection.sendall(told.encode()) or (task.rank, task.world_size)
        time.sleep(0.05)


def fail_in_rank_two():
    work.note("start", rank := hd.current_task().rank)
    while rank != 2 or len(work.noted("start")) % 4:
        time.sleep(0.05)
    raise ValueError("out of cheese")


def test_ranks_meet_across_nodes_and_one_failure_ends_them_all(batch):
    with hd.Dispatcher("run", batch.scheduler(nodes=2, cores=2, max_jobs=1)) as d:
        heard, *others = d.options(ranks=4).submit(meet).result()
        assert [told[:7] for told in heard] == ["0 0 4 2", "1 1 4 2", "2 0 4 2", "3 1 4 2"]
        assert len({told[8:] for told in heard}) == 2
        assert others == [(1, 4), (2, 4), (3, 4)]
        error = d.options(ranks=4, max_retries=1).submit(fail_in_rank_two).exception()
    assert repr(error) == "ValueError('out of cheese')"
    assert "Rank 2 of 4 was the first" in str(error.__cause__)
    assert "in fail_in_rank_two" in str(error.__cause__)
    assert len(work.noted("start")) == 8


def test_rank_zero_checkpoints_and_all_restore(slurm):
    def count():
        task, step = hd.current_task(), hd.restore(0)
        while not task.attempt:
            step += 1
            work.note(f"step{task.rank}", step)
            time.sleep(0.1)
            hd.checkpoint(step, every="1h")
        return step

    with hd.Dispatcher("run", slurm.scheduler(cores=2)) as d:
        future = d.options(ranks=2).submit(count)
        wait_for(lambda: work.noted("step0") and work.noted("step1"))
        slurm.cancel(*slurm.queued())
        assert future.result() == [work.noted("step0")[-1]] * 2


@pytest.mark.parametrize("launcher", ["mpiexec.mpich", "srun --mpi=pmi2"])
def test_an_mpi_program_has_the_whole_job_and_goes_on_in_the_next(own_slurm, launcher):
    needs("mpicc.mpich", package="libmpich-dev")
    Path("counter.c").write_text(COUNTER)
    subprocess.run(["mpicc.mpich", "counter.c", "-o", "counter"], check=True)
    flags = own_slurm.flags(nodes=2, cores=2, ranks_per_node=2, max_jobs=1, poll_interval="1s")
    client = start_cli(f"submit run {flags} --whole-job --resumable -- {launcher} ./counter")
    wait_for(lambda: Path("begun").exists() or client.poll() is not None)
    own_slurm.command("scancel", "--batch", "--signal=USR1", *own_slurm.queued())
    finished(client)
    assert results()[0].stdout == "6\n"
    assert cli("status run --json").stdout.count('"ended"') == 2
