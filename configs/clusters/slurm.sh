#!/bin/bash
# A farm for the length of one Slurm job: sbatch slurm.sh sweep.yaml
# Not tried on Slurm. Submit it again to resume a sweep that ran out of time.
#SBATCH --job-name=tilefarm
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=08:00:00
set -eu
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_worker_niceness=0
head=$(hostname)
address="$(hostname -I | cut -d' ' -f1):6379"

# The job's script runs on its first node. Slurm ends every Ray process when the script ends.
srun --overlap --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --head --block --include-dashboard=false --disable-usage-stats &
until ray health-check --address "$address" 2>/dev/null; do sleep 2; done
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
    srun --overlap --nodes=$((SLURM_JOB_NUM_NODES - 1)) --exclude="$head" \
        ray start --address "$address" --block --disable-usage-stats &
fi

# Nodes that are late join the sweep as they come up.
tilefarm run "$1" --address "$address"
