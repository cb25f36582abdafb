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

job_name=  # Filled in when hpcdispatch submits it.
export HPCDISPATCH_JOB_ID=$PBS_JOBID
[[ $job_name =~ ^hd[0-9]+-[0-9a-f]{6}$ ]] || job_name=by-hand-${HPCDISPATCH_JOB_ID%%.*}
export HPCDISPATCH_JOB=/scratch/run/jobs/$job_name
mkdir -p "$HPCDISPATCH_JOB" && exec >>"$HPCDISPATCH_JOB/log" 2>&1 || exit
at_exit() {
    : >"$HPCDISPATCH_JOB/exit.$?"
    rm -f "$HPCDISPATCH_JOB/node.sh"
}
trap at_exit EXIT

# A job that was cancelled has nothing to do, and one that was requeued has been replaced.
[[ -e $HPCDISPATCH_JOB/cancelled || -e $HPCDISPATCH_JOB/script.sh ]] && exit 0
sed 's/^job_name=hd[^ ]*/job_name=/' "$0" >"$HPCDISPATCH_JOB/script.sh"
# PBS signals the login shell around this script too, and kills the job when that one dies of it.
# So it is stopped until this script has ended, also after a suspension, and its signals wait.
read -r _ _ _ _ _ session _ </proc/$$/stat
if [[ $session == "$PPID" ]]; then
    coproc { trap '' TERM USR1; cat >/dev/null; kill -CONT "$PPID"; }
    trap 'sleep 0.5; kill -STOP "$PPID"' CONT
    kill -STOP "$PPID"
fi

[[ $PBS_O_PATH == *":$PATH" ]] && PATH=$PBS_O_PATH || PATH=$PBS_O_PATH:$PATH
listing=$(timeout 20 qstat -f "$PBS_JOBID")
export HPCDISPATCH_PBS_JOB=$(grep -E '^Job Id|^ +(exec_host|exec_vnode|Resource_List.place) ' <<<"${listing//$'\n\t'/}" | cut -c-50000)
export HPCDISPATCH_TIME_LEFT=$(echo "$listing" | awk '
    $1 ~ /\.walltime$/ { split($3, t, ":"); seconds[$1] = t[1] * 3600 + t[2] * 60 + t[3] }
    END { if (limit = seconds["Resource_List.walltime"]) print limit - seconds["resources_used.walltime"] "/" limit }')
first_lines=($(awk '!seen[$0]++ { print NR - 1 }' "$PBS_NODEFILE"))

start_runner() {
    export HPCDISPATCH_STARTED=$(date +%s) HPCDISPATCH_CORES=${PBS_NUM_PPN:-$(( NCPUS > 32 ? NCPUS : 32 ))}
    export HPCDISPATCH_HOSTNAME=$(uname -n)
    : >"$HPCDISPATCH_JOB/${HPCDISPATCH_RANK:-0}.on.$HPCDISPATCH_HOSTNAME"
    cd / || exit
    export PBS_O_WORKDIR=$PWD
    umask 022
    # PBS sets this for a task that has the whole job. Each one-core task would use as many threads.
    export HPCDISPATCH_BATCH_OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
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
    wait_for $child
    exit $status
}
wait_for() { while wait $1; status=$?; kill -0 $1 2>/dev/null; do :; done; }

if (( ${#first_lines[@]} <= 1 )); then
    supervise start_runner
fi

{
    declare -p PATH ${!HPCDISPATCH_*}
    echo 'export HPCDISPATCH_RANK=$HPCDISPATCH_INDEX'
    inherited=$'\n'$(tr '\0' '\n' </proc/$$/environ)$'\n'
    for name in $(compgen -e); do
        [[ $inherited == *$'\n'"$name=${!name}"$'\n'* ]] || declare -p "$name"
    done
    declare -f start_runner supervise wait_for
    echo 'trap ": >\"\$HPCDISPATCH_JOB/\$HPCDISPATCH_RANK.exited\"" EXIT'
    echo 'supervise start_runner'
} >"$HPCDISPATCH_JOB/node.sh"

launch_on_each_node() {
    HPCDISPATCH_INDEX=0 /bin/bash "$HPCDISPATCH_JOB/node.sh" &
    children=($!) others=$(seq $((${#first_lines[@]} - 1)))
    trap '' USR1
    for index in $others; do  # Under a login shell, as PBS has started this script.
        pbsdsh -n "${first_lines[index]}" -- /usr/bin/env USER="$USER" LOGNAME="$LOGNAME" \
            SHELL="${SHELL:-/bin/bash}" HPCDISPATCH_JOB="$HPCDISPATCH_JOB" HPCDISPATCH_INDEX="$index" \
            /bin/bash -c 'exec -l "$SHELL" <<<"exec /bin/bash \"\$HPCDISPATCH_JOB/node.sh\""' &
        children+=($!)
    done
    # qsig reaches only this node, and leaves pbsdsh unable to start anything on the others.
    trap 'kill -USR1 "${children[0]}" 2>/dev/null; : >"$HPCDISPATCH_JOB/warned"' USR1
    trap 'kill -TERM "${children[@]}" 2>/dev/null; terminated=$others' TERM
    until wait; do :; done
    # At TERM pbsdsh passes it on and exits, and the end of this script would kill the nodes' tasks.
    for index in $terminated; do
        until [[ -e $HPCDISPATCH_JOB/$index.exited ]] || (( waited++ > 9000 )); do sleep 0.2; done
    done
}
supervise launch_on_each_node
# The job has ended by here: lines below never run.
