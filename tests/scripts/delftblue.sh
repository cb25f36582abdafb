#!/bin/bash
#SBATCH --job-name=hpcdispatch
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=0-01:00:00
#SBATCH --mem-per-cpu=2048M
#SBATCH --partition=compute
#SBATCH --output=/scratch/run/logs/hpcdispatch.o%j
#SBATCH --open-mode=append
#SBATCH --no-requeue

job_name=  # Filled in when hpcdispatch submits it.
export HPCDISPATCH_JOB_ID=$SLURM_JOB_ID
[[ $job_name =~ ^hd[0-9]+-[0-9a-f]{6}$ ]] || job_name=by-hand-${HPCDISPATCH_JOB_ID%%.*}
export HPCDISPATCH_JOB=/scratch/run/jobs/$job_name
mkdir -p "$HPCDISPATCH_JOB" && exec >>"$HPCDISPATCH_JOB/log" 2>&1 || exit
at_exit() {
    : >"$HPCDISPATCH_JOB/exit.$?"
}
trap at_exit EXIT

# A job that was cancelled has nothing to do, and one that was requeued has been replaced.
[[ -e $HPCDISPATCH_JOB/cancelled || -e $HPCDISPATCH_JOB/script.sh ]] && exit 0
sed 's/^job_name=hd[^ ]*/job_name=/' "$0" >"$HPCDISPATCH_JOB/script.sh"
srun_on() {
    # These would hold a step to one rank's share, or conflict with its flags.
    unset $(compgen -e | grep -E '^(SLURM|SRUN)_(GPU|TRES_|CPUS_PER_|NTASKS_PER_GPU|MEM_PER_GPU)')
    unset SLURM_JWT  # With it, srun would offer the nodes a token that they cannot check.
    exec srun --nodes="$1" --ntasks="$1" --ntasks-per-node=1 \
        --overlap --cpu-bind=none --mpi=none --export=ALL --input=all "${@:2}"
}

# Some signals go only to steps, as at the start of a preemption's grace time. In this idle one a
# process dies of TERM and another of USR1, for the runner here to see. Before 22.05, it would keep a
# core from the tasks' own steps.
if [[ $SLURMD_NODENAME && ! $(srun --version) =~ \ (1.|2[01])\. ]]; then
    coproc IDLE { srun_on 1 --nodelist="$SLURMD_NODENAME" --job-name=signals --mem=0 --gres=none \
        --quiet /bin/sh -c 'exec 3<&0; trap : TERM USR1
            (trap "" USR1; exec cat) <&3 & first=$!
            (trap "" TERM; exec cat) <&3 & echo "pids $first $!"
            until wait; do :; done' 2>&1; }
    while read -r -t 30 -u "${IDLE[0]}" line && [[ $line != pids* ]]; do said=$line; done
    [[ $line == pids* ]] && export HPCDISPATCH_IDLE_STEP=${line#pids } ||
        echo "hpcdispatch: srun starts no step, so a preemption's grace time goes unseen. $said"
fi
export HPCDISPATCH_TIME_LEFT=$(timeout 20 squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L/%l)

start_runner() {
    export HPCDISPATCH_STARTED=$(date +%s) HPCDISPATCH_CORES=${SLURM_CPUS_ON_NODE:-16}
    export HPCDISPATCH_HOSTNAME=${SLURMD_NODENAME:-$(uname -n)}
    : >"$HPCDISPATCH_JOB/${HPCDISPATCH_RANK:-0}.on.$HPCDISPATCH_HOSTNAME"
    cd / || exit
    export SLURM_SUBMIT_DIR=$PWD
    if (( HPCDISPATCH_CORES > 16 )); then  # Whether that is the whole node.
        export HPCDISPATCH_NODE_CORES=$(timeout 20 scontrol show node "$HPCDISPATCH_HOSTNAME" |
            grep -Eo 'CPU(Efctv|Tot)=[0-9]+' | cut -d= -f2)
    fi
    # Lines that set up each node, such as `module load`, go here.
    exec python -m hpcdispatch.runner --serialized-runner-kwargs KWARGS
}

# Bash runs no trap while a command is in the foreground, so pass signals on from behind it.
supervise() {
    "$@" &
    child=$!
    trap 'kill -USR1 $child 2>/dev/null' USR1
    trap 'kill -TERM $child 2>/dev/null' TERM
    wait_for $child
    exit $status
}
wait_for() { while wait $1; status=$?; kill -0 $1 2>/dev/null; do :; done; }

if [[ $SLURM_JOB_NUM_NODES == 1 && $SLURMD_NODENAME ]]; then
    supervise start_runner
fi

{
    declare -p PATH ${!HPCDISPATCH_*}
    echo 'export HPCDISPATCH_RANK=$SLURM_NODEID'
    echo '[[ $SLURMD_NODENAME == "$BATCH_HOST" ]] && exit'
    echo '[[ $BATCH_HOST && $HPCDISPATCH_RANK == 0 ]] && HPCDISPATCH_RANK=$SLURM_JOB_NUM_NODES'
    echo 'own=$(declare -p ${!SLURMD_*} ${!SLURM_TOPOLOGY_*} SLURM_{CONF,{C,G}PUS_ON_NODE} 2>&-)'
    echo 'unset BATCH_HOST ${!SLURM*} ${!SRUN_*}'
    (unset SLURM_JWT; declare -p ${!SLURM*} ${!SRUN_*})
    echo 'eval "$own"; export SLURM_{NODE,PROC}ID=$HPCDISPATCH_RANK'
    echo '(( HPCDISPATCH_RANK == 0 )) || unset HPCDISPATCH_IDLE_STEP'
    echo '(trap "" TERM USR1; while read -r name; do kill -$name $$; done) <&0 &>/dev/null &'
    declare -f start_runner supervise wait_for
    echo 'trap ": >\"\$HPCDISPATCH_JOB/\$HPCDISPATCH_RANK.exited\"" EXIT'
    echo 'supervise start_runner'
} >"$HPCDISPATCH_JOB/node.sh"

launch_on_each_node() {
    # This node's runner stays out of the step, or a signal for steps would also reach the srun of
    # a task, which answers TERM by killing its program.
    if [[ $SLURMD_NODENAME ]]; then
        SLURM_NODEID=0 /bin/bash "$HPCDISPATCH_JOB/node.sh" </dev/null &
        here=$!
        export BATCH_HOST=$SLURMD_NODENAME  # The step spans it all the same, as --gpus demands.
    fi
    # For the same reason ours gets a process group of its own, and signals go by name to its input.
    set -m
    coproc srun_on "$SLURM_JOB_NUM_NODES" --whole --no-kill --kill-on-bad-exit=0 --wait=0 \
        /bin/bash "$HPCDISPATCH_JOB/node.sh" >&2
    set +m
    pass_on() { kill -"$1" $here; echo "$1" >&"${COPROC[1]}"; } 2>/dev/null
    trap 'pass_on USR1' USR1
    trap 'pass_on TERM' TERM
    trap : PIPE
    wait_for $!
    step_status=$status
    if (( step_status )) && [[ $here && $(ls "$HPCDISPATCH_JOB" | grep -c '^[1-9].*\.on\.') == 0 ]]; then
        echo "hpcdispatch: srun has started nothing on the job's other nodes."
        pass_on TERM
    fi
    [[ $here ]] && wait_for $here
    return $((step_status > status ? step_status : status))
}
supervise launch_on_each_node
# The job has ended by here: lines below never run.
