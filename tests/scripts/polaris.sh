#!/bin/bash
#PBS -N hpcdispatch
#PBS -l select=10:ncpus=32:system=polaris
#PBS -l place=scatter
#PBS -l walltime=01:00:00
#PBS -A MyProject
#PBS -j oe
#PBS -o /scratch/run/logs/
#PBS -r n
#PBS -l filesystems=home:eagle

job_name=$PBS_JOBNAME
export HPCDISPATCH_JOB_ID=$PBS_JOBID
[[ $job_name =~ ^hd[0-9]+-[0-9a-f]{6}$ ]] || job_name=by-hand-${HPCDISPATCH_JOB_ID%%.*}
export HPCDISPATCH_JOB=/scratch/run/jobs/$job_name
mkdir -p "$HPCDISPATCH_JOB" && exec >>"$HPCDISPATCH_JOB/log" 2>&1 || exit
trap ': >"$HPCDISPATCH_JOB/exit.$?"' EXIT

# A job that was cancelled has nothing to do, and one that was requeued has been replaced.
[[ -e $HPCDISPATCH_JOB/cancelled || -e $HPCDISPATCH_JOB/script.sh ]] && exit 0
cp "$0" "$HPCDISPATCH_JOB/script.sh"
[[ $PBS_O_PATH == *":$PATH" ]] && PATH=$PBS_O_PATH || PATH=$PBS_O_PATH:$PATH
listing=$(timeout 20 qstat -f "$PBS_JOBID")
export HPCDISPATCH_TIME_LEFT=$(echo "$listing" | awk '
    $1 ~ /\.walltime$/ { split($3, t, ":"); seconds[$1] = t[1] * 3600 + t[2] * 60 + t[3] }
    END { if (limit = seconds["Resource_List.walltime"]) print limit - seconds["resources_used.walltime"] }')
# Where chunks have ompthreads, NCPUS is that and not their cores.
export HPCDISPATCH_NCPUS=$(echo "$listing" |
    sed -n '/+/d; /ompthreads/s/^ *Resource_List.select = .*ncpus=\([0-9]*\).*/\1/p')
first_lines=($(awk '!seen[$0]++ { print NR - 1 }' "$PBS_NODEFILE"))

start_runner() {
    export HPCDISPATCH_STARTED=$(date +%s) HPCDISPATCH_CORES=${HPCDISPATCH_NCPUS:-${NCPUS:-${PBS_NUM_PPN:-32}}}
    export HPCDISPATCH_HOSTNAME=$(uname -n)
    : >"$HPCDISPATCH_JOB/${HPCDISPATCH_RANK:-0}.on.$HPCDISPATCH_HOSTNAME"
    cd / || exit
    unset OMP_NUM_THREADS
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

if (( ${#first_lines[@]} <= 1 )); then
    supervise start_runner
fi

# A task that has the whole job gets these back as they are now.
for name in ${!SLURM*} ${!PBS_*} ${!OMP_*}; do
    [[ $name == SLURM_JWT ]] || export "HPCDISPATCH_BATCH_$name=${!name}"
done
{
    declare -p PATH ${!HPCDISPATCH_*}
    declare -f start_runner supervise
    echo 'export HPCDISPATCH_RANK=$1'
    echo 'trap ": >\"\$HPCDISPATCH_JOB/\$HPCDISPATCH_RANK.exited\"" EXIT'
    echo 'supervise start_runner'
} >"$HPCDISPATCH_JOB/node.sh"
start_on_each_node() {
    trap : TERM USR1
    for line in "${first_lines[@]}"; do
        pbsdsh -n "$line" -- /bin/bash "$HPCDISPATCH_JOB/node.sh" "$line" &
    done
    until wait; do :; done
}
supervise start_on_each_node
# The job has ended by here: lines below never run.
