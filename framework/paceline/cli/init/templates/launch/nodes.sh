#!/bin/sh
# Usage, on every node: NNODES=2 HEAD=node0 launch/nodes.sh [TORCHRUN OPTION...] SCRIPT [OVERRIDE...]
#   NNODES    N, or MIN:MAX to go on while nodes leave and join
#   HEAD      HOST or HOST:PORT of the node where the others meet (port 29400)
#   RANKS     on each node: one per GPU, or 2 on CPU
#   RESTARTS  how often to start again after a failure or a lost node (3)
# The ports have no authentication: use a network that you trust.
set -eu
: "${NNODES:?set it to the number of nodes, or to MIN:MAX}"
: "${HEAD:?set it to the host name of one of the nodes, the same on all}"
ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}

export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# torchrun tells only the first nodes where its shared store is, and one that joins later waits for ever.
# Paceline's ranks use the head's store instead, which lasts whichever other node is lost.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PACELINE_HEAD="$HEAD"
exec python -m torch.distributed.run --nnodes="$NNODES" --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint="$HEAD" --max-restarts="${RESTARTS:-3}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@"
