"""A user's own job script, run unchanged."""

import re
from pathlib import Path

import pytest

import hpcdispatch as hd

from helpers import cli, finished, here, job_ids, results, start_cli, wait_for

#: The first two tasks wait for each other, so they would meet in a shared scratch folder.
ARRAY = """#!/bin/bash
#SBATCH --job-name=count --array=1,4-10:3%2
#SBATCH -c 2 --mem=300 --time=5 --gres=gpu:1 --export=ALL,WORD=yes
#SBATCH --output=logs/%x-%3a.out --error=logs/%A_%a.err
mkdir -p scratch && mkdir scratch/$SLURM_JOB_ID || exit
seq $SLURM_ARRAY_TASK_ID >scratch/$SLURM_JOB_ID/lines
until (( $(ls scratch | wc -l) > 1 )); do sleep 0.1; done
wc -l <scratch/$SLURM_JOB_ID/lines
echo $WORD "$@" $(tr , ' ' <<<$CUDA_VISIBLE_DEVICES | wc -w)
[[ -e $SLURM_SUBMIT_DIR/logs/${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID.err ]] && echo here
env | grep -E '^SLURM_(ARRAY_TASK|CPUS|MEM|N[TPN]|TASKS|JOB_(NAME|CPUS|NUM)|GPUS)' | sort
srun bash -c 'echo step $SLURM_NTASKS $SLURM_CPUS_PER_TASK $(wc -l <scratch/$SLURM_JOB_ID/lines)'
exit $((SLURM_ARRAY_TASK_ID == 7))
"""


def printed():
    return {path.name: path.read_text() for path in Path("logs").glob("*.out")}


def test_a_script_prints_what_it_does_under_sbatch(own_slurm):
    Path("job.sh").write_text(ARRAY)
    Path("logs").mkdir()
    own_slurm.command("sbatch", "--wait", "job.sh", "a b", "{index}")
    native = printed()
    for folder in ("logs", "scratch"):
        Path(folder).rename(f"native-{folder}")
    flags = own_slurm.flags(cores=8, max_jobs=1)
    said = cli(f"submit run {flags} --batch-script job.sh -- 'a b' {{index}}", expect=1).stderr
    assert printed() == native
    assert native["count-004.out"].startswith("4\nyes a b {index} 1\nhere\n")
    assert native["count-004.out"].endswith("step 1 2 4\n")
    rows = hd.Run("run").results()
    assert [(row["index"], row["status"]) for row in rows] == [
        *((1, "done"), (4, "done"), (7, "failed"), (10, "done"))
    ]
    assert rows[1]["result"].stdout == native["count-004.out"]
    assert re.search(r"See logs/\d+_7.err", said)
    assert len(job_ids()) == 1


def test_a_script_over_several_nodes_has_a_job_to_itself(own_slurm):
    lines = "#SBATCH -N 2 -n 3 -a 0-1\r\necho $SLURM_JOB_ID\r\nsrun printenv SLURMD_NODENAME\r\n"
    Path("job.sh").write_text(lines)
    cli("submit run --scheduler slurm --poll-interval 2s --max-jobs 1 --batch-script job.sh")
    (first, *hosts), (second, *_) = (result.stdout.split() for result in results())
    assert (len(hosts), len({*hosts})) == (3, 2)
    assert first != second


def test_a_pbs_script_sees_a_job_of_its_own(pbs):
    Path("job.pbs").write_text(
        "#PBS -N fit -J 2-3 -j oe -o out.^array_index^ -v \"A='b,c',HOME\"\n"
        "#PBS -l select=1:ncpus=2:mpiprocs=2\n"
        '[[ $PWD == $HOME ]] && cd $PBS_O_WORKDIR && mkdir "$PBS_JOBID" || exit\n'
        "echo $PBS_ARRAY_INDEX $PBS_JOBNAME $NCPUS $A; wc -l <$PBS_NODEFILE >&2\n"
    )
    cli(f"submit run {pbs.flags(cores=4)} --batch-script job.pbs")
    assert [Path(f"out.{i}").read_text() for i in (2, 3)] == [
        "2 fit 2 b,c\n2\n",
        "3 fit 2 b,c\n2\n",
    ]


@pytest.mark.quick
def test_a_script_is_copied_at_submission_and_an_edit_to_its_commands_is_noticed():
    def write(array, body):
        Path("job.sh").write_text(f"#SBATCH -a {array} -o /dev/null\n{body}\n")

    line = "submit run --scheduler local --cores 1 --batch-script job.sh"
    body = "touch begun; until [ -e go ]; do sleep 0.1; done; echo $SLURM_ARRAY_TASK_ID >>seen"
    write("1-2", body)
    client = start_cli(line)
    wait_for(Path("begun").exists)
    write("1-2", "false")
    Path("go").touch()
    finished(client)
    assert "the file job.sh" in here(line, expect=2).stderr
    write("1-3 -t 9", f"# Three now.\n{body}")
    assert "2 finished tasks reused" in cli(line).stderr
    assert Path("seen").read_text() == "1\n2\n3\n"
    write("1-2", "echo $SLURM_ARRAY_TASK_COUNT")
    cli(f"{line} --on-code-change rerun")
    assert "the extent of its array" in here(f"{line} --array 1-4", expect=2).stderr


@pytest.mark.quick
def test_a_command_that_is_given_an_array_index_by_hand_has_an_id_of_its_own():
    flags = "--scheduler local --grid i=1:3 --task-env SLURM_ARRAY_TASK_ID={i}"
    cli(f"submit run {flags} --shell 'mkdir $SLURM_JOB_ID; echo $SLURM_ARRAY_TASK_ID'")
    assert [result.stdout for result in results()] == ["1\n", "2\n", "3\n"]


def test_a_script_waits_for_another_whose_tasks_do_not_fit_its_jobs(own_slurm):
    Path("big.sh").write_text(
        "#!/bin/bash -l\n#SBATCH -J big -a 1-2%1 -c 4 -t 2:00:00\n"
        "until [ -e go ]; do sleep 0.1; done\n"
        "PATH=/usr/bin:/bin; srun echo a; /usr/bin/srun echo b\n"
    )
    Path("small.sh").write_text("#SBATCH -t 5\ncat slurm-*_?.out")
    line = "submit run --scheduler slurm --poll-interval 2s --max-jobs 1 --detach --batch-script"
    cli(f"{line} big.sh")
    cli(f"{line} small.sh --after big")
    Path("go").touch()
    wait_for(lambda: hd.Run("run").status()["state"] == "done" or len(job_ids()) > 3)
    assert len(job_ids()) <= 3
    assert results()[2].stdout == "a\nb\na\nb\n"


@pytest.mark.quick
def test_a_change_within_quotes_or_in_a_listed_sample_is_noticed():
    def write(method):
        Path("job.sh").write_text(
            f'#SBATCH -a 2\necho "\n#p {method}"\n'
            "S=$(sed -n ${SLURM_ARRAY_TASK_ID}p samples); cat $S.dat\n"
        )

    write("B3LYP")
    Path("samples").write_text("A\nB\n")
    Path("B.dat").write_text("1")
    cli(line := "submit run --scheduler local --batch-script job.sh")
    Path("B.dat").write_text("22")
    assert "the file B.dat" in here(line, expect=2).stderr
    write("MP2")
    assert "the file job.sh" in here(line, expect=2).stderr
