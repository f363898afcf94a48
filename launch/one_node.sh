#!/bin/sh
# Usage: launch/one_node.sh SCRIPT [OVERRIDE...]
# Starts one rank per GPU, or 2 CPU ranks where there is none. RANKS=N chooses another number.
set -eu
ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}

# The ports of torchrun and gloo have no authentication, so the ranks talk over loopback.
[ "$(uname)" = Linux ] && export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" "$@"
