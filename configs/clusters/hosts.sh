#!/bin/sh
# A farm of plain hosts. Tried: the same Ray commands, on network namespaces of one machine.
#
#   on the head:         hosts.sh head OWN_IP
#   on each other host:  hosts.sh node OWN_IP HEAD_IP
#   on the head again:   tilefarm run sweep.yaml --address HEAD_IP:6379
#
# First, in each of those shells, export RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN, as made by
# `openssl rand -hex 32`. Set CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES to lend only some cards.
set -eu
: "${RAY_AUTH_MODE:?}" "${RAY_AUTH_TOKEN:?}"
export RAY_worker_niceness=0  # Ray's workers would otherwise yield the CPU while they time it.

case "$1" in
head) exec ray start --head --node-ip-address "$2" --include-dashboard=false --disable-usage-stats ;;
node) exec ray start --address "$3:6379" --node-ip-address "$2" --disable-usage-stats ;;
*) echo "usage: hosts.sh head OWN_IP | hosts.sh node OWN_IP HEAD_IP" >&2; exit 2 ;;
esac
