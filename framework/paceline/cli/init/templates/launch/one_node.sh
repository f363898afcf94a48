#!/bin/sh
# Usage: launch/one_node.sh [TORCHRUN OPTION...] SCRIPT [OVERRIDE...]
# Trains on this machine, and listens on loopback only.
#   RANKS     one per GPU, or 2 on CPU
#   RESTARTS  how often to start again after a failure (0)
set -eu
exec python -m paceline.loopback ${RANKS:+"--nproc-per-node=$RANKS"} --max-restarts="${RESTARTS:-0}" "$@"
