#!/bin/bash
# The head on the first node, and collectors on every other. From a folder that all nodes share:
#
#   sbatch configs/slurm/train.sbatch [--learner] CONFIG RUN_DIR [key.path=value ...]
#
# With --learner, every node is a shard that trains too, which needs a trusted network.
# Submitted again, or requeued, it resumes RUN_DIR.
#SBATCH --job-name=repertory
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

usage="usage: sbatch train.sbatch [--learner] CONFIG RUN_DIR [key.path=value ...]"
hosts=() role=(--collectors "$SLURM_CPUS_PER_TASK")
if [ "${1:-}" = --learner ]; then
    hosts=("learner.hosts=$SLURM_JOB_NUM_NODES") role=(--learner)
    shift
fi
config=${1:?$usage} run=${2:?$usage}
shift 2
port=$((20000 + SLURM_JOB_ID % 10000)) # jobs that share a node get different ports
others=$((SLURM_JOB_NUM_NODES - 1))

if grep -Eqs '"status": "(solved|finished)"' "$run/summary.json"; then
    exec repertory status "$run"
elif [ -e "$run/config.yaml" ]; then
    start=(--resume "$run")
else
    start=("$config" "run_dir=$run")
fi
repertory launch "${start[@]}" "cluster.listen=tcp://0.0.0.0:$port" "${hosts[@]}" "$@" &
head=$!
trap 'kill -TERM "$head" 2>/dev/null || true' TERM

if ((others > 0)); then
    # --wait covers the time until the head has written its key. Modules are found beside the config.
    srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --exclude="$SLURMD_NODENAME" --chdir="$(dirname "$(realpath -m "$config")")" \
        repertory attach "tcp://$SLURMD_NODENAME:$port" --key "$(realpath -m "$run")/cluster.key" \
        "${role[@]}" --wait &
    collectors=$!
    trap 'kill -TERM "$collectors" 2>/dev/null || true; wait' EXIT
fi

# A signal ends `wait` early, while the head is still saving.
while kill -0 "$head" 2>/dev/null; do
    wait "$head" || true
done
wait "$head"
