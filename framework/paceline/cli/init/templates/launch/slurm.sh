#!/bin/bash
# Usage: sbatch [SBATCH OPTION...] launch/slurm.sh [TORCHRUN OPTION...] SCRIPT [OVERRIDE...]
# Saves two minutes before the time limit, and queues the job again. Submit it from a shared folder.
#   RANKS     on each node: one per GPU, or 2 on CPU
#   RESTARTS  how often to start again after a failure, within one allocation (0)
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -eu
: "${SLURM_JOB_ID:?submit this script with sbatch}"

# Rank 0 may be on any node.
folder=$(mktemp -d "$PWD/.slurm-$SLURM_JOB_ID-XXXXXX")
trap 'rm -rf "$folder"' EXIT
export PACELINE_STATUS_FILE=$folder/status OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# torchrun would kill ranks that are still saving 30 s after the warning. SLURM's time limit is the only one.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-86400}

step='' warned='' cancelled=''
# A failure from before the warning is one that a restart has dealt with.
trap 'warned=1
    if grep -qsx failed "$PACELINE_STATUS_FILE"; then rm -f "$PACELINE_STATUS_FILE"; fi
    [ -z "$step" ] || kill -USR1 "$step" 2>/dev/null || true' USR1
# SLURM sends this to the ranks too, and they then record `preempted`.
trap 'cancelled=1' TERM

if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
    torchrun=(paceline.loopback ${RANKS:+"--nproc-per-node=$RANKS"})
else
    ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}
    head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    torchrun=(torch.distributed.run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks"
        --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))"
        "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
fi

code=1
if [ -z "$warned$cancelled" ]; then
    srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        python -m "${torchrun[@]}" --max-restarts="${RESTARTS:-0}" "$@" &
    step=$!
    # A trapped signal ends `wait` early, while the ranks are still saving.
    while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
    wait "$step" && code=0 || code=$?
fi

# Without a new checkpoint, the next allocation would only repeat this one.
should_requeue() {
    local file=$PACELINE_STATUS_FILE
    if [ -e "$file.saved" ]; then return 0; fi
    # Killed while it trained or saved.
    if [ -e "$file.started" ] && [ ! -e "$file" ]; then return 1; fi
    # The script has written the status itself.
    if [ ! -e "$file.started" ] && [ -e "$file" ]; then return 0; fi
    # Warned before there was anything to save, which gets one more try.
    [ "${SLURM_RESTART_COUNT:-0}" = 0 ]
}

# Ranks that the warning reaches while they start, or that are killed while they save, write no status.
status=$(cat "$PACELINE_STATUS_FILE" 2>/dev/null || echo "${warned:+preempted}")
if [ "$status" = preempted ] && [ "$code" != 0 ] && [ -z "$cancelled" ]; then
    if should_requeue; then
        echo "The run was preempted. Job $SLURM_JOB_ID goes back in the queue."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The run was preempted with no new checkpoint, so job $SLURM_JOB_ID is not queued again." \
            "Give it a longer time limit or an earlier warning, or set checkpoint.every_s." >&2
    fi
fi
exit "$code"
