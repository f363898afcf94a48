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

# Ranks that the warning reaches while they start write no status.
status=$(cat "$PACELINE_STATUS_FILE" 2>/dev/null || echo "${warned:+preempted}")
if [ "$status" = preempted ] && [ "$code" != 0 ] && [ -z "$cancelled" ]; then
    echo "The run was preempted. Job $SLURM_JOB_ID goes back in the queue."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
