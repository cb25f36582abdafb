#!/bin/bash
#SBATCH --job-name=hpcdispatch
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=0-01:00:00
#SBATCH --mem-per-cpu=2048M
#SBATCH --partition=compute
#SBATCH --output=/scratch/run/logs/%x.o%j
#SBATCH --open-mode=append
#SBATCH --no-requeue

job_name=$SLURM_JOB_NAME
export HPCDISPATCH_JOB_ID=$SLURM_JOB_ID
[[ $job_name =~ ^hd[0-9]+-[0-9a-f]{6}$ ]] || job_name=by-hand-${HPCDISPATCH_JOB_ID%%.*}
export HPCDISPATCH_JOB=/scratch/run/jobs/$job_name
mkdir -p "$HPCDISPATCH_JOB" && exec >>"$HPCDISPATCH_JOB/log" 2>&1 || exit
trap ': >"$HPCDISPATCH_JOB/exit.$?"' EXIT

# A job that was cancelled has nothing to do, and one that was requeued has been replaced.
[[ -e $HPCDISPATCH_JOB/cancelled || -e $HPCDISPATCH_JOB/script.sh ]] && exit 0
cp "$0" "$HPCDISPATCH_JOB/script.sh"
export HPCDISPATCH_TIME_LEFT=$(timeout 20 squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L)

start_runner() {
    export HPCDISPATCH_STARTED=$(date +%s) HPCDISPATCH_CORES=${SLURM_CPUS_ON_NODE:-16}
    export HPCDISPATCH_HOSTNAME=${SLURMD_NODENAME:-$(uname -n)}
    : >"$HPCDISPATCH_JOB/${HPCDISPATCH_RANK:-0}.on.$HPCDISPATCH_HOSTNAME"
    cd / || exit
    # Lines that set up each node, such as `module load`, go here.
    exec python -m hpcdispatch.runner --serialized-runner-kwargs KWARGS
}

# Bash runs no trap while a command is in the foreground, so pass signals on from behind it.
supervise() {
    "$@" &
    child=$!
    trap 'kill -USR1 $child 2>/dev/null' USR1
    trap 'kill -TERM $child 2>/dev/null' TERM
    while wait $child; status=$?; kill -0 $child 2>/dev/null; do :; done
    exit $status
}

if [[ $SLURM_JOB_NUM_NODES == 1 && $SLURMD_NODENAME ]]; then
    supervise start_runner
fi

# A task that has the whole job gets these back as they are now.
for name in ${!SLURM*} ${!PBS_*} ${!OMP_*}; do
    [[ $name == SLURM_JWT ]] || export "HPCDISPATCH_BATCH_$name=${!name}"
done
{
    declare -p PATH ${!HPCDISPATCH_*}
    declare -f start_runner supervise
    echo 'export HPCDISPATCH_RANK=$SLURM_NODEID'
    echo 'trap ": >\"\$HPCDISPATCH_JOB/\$HPCDISPATCH_RANK.exited\"" EXIT'
    echo 'supervise start_runner'
} >"$HPCDISPATCH_JOB/node.sh"
# From Slurm 23.11 these would hold each runner to one rank's share.
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK
unset SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_GPU
unset SLURM_JWT  # With it, srun would offer the nodes a token that they cannot check.
supervise srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
    --ntasks-per-node=1 --whole --overlap --cpu-bind=none --mpi=none --export=ALL --no-kill \
    --kill-on-bad-exit=0 --wait=0 /bin/bash "$HPCDISPATCH_JOB/node.sh"
# The job has ended by here: lines below never run.
