#!/usr/bin/env bash
# usage: [NODES=1] [GPUS=1] launch/slurm.sh [--dry-run] (train | generate) [FLAG...]
# Submits a job with one task for each of GPUS GPUs on each of NODES nodes. Set the partition and
# time with sbatch's own variables, SBATCH_PARTITION and SBATCH_TIMELIMIT.
# Tested against a stand-in for sbatch; not yet run on a real cluster.
source "$(dirname "$0")/common.sh"

# JAX wants every GPU of a node visible to each task, so this avoids --gpus-per-task.
# SIGTERM comes two minutes before the time limit, and training saves.
launch sbatch --job-name=storyvae --nodes="${NODES:-1}" --ntasks-per-node="${GPUS:-1}" \
  --gpus-per-node="${GPUS:-1}" --signal=TERM@120 --requeue --open-mode=append \
  --wrap="exec $(quoted srun "${STORYVAE:-storyvae}" "$@" --distributed)"
