#!/usr/bin/env bash
# usage: [NODES=1] [GPUS=1] [CPUS=8] launch/slurm.sh [--dry-run] (train | generate | sweep) [FLAG...]
# Submits a job with one task, of CPUS cores, for each of GPUS GPUs on each of NODES nodes. A sweep
# is an array of such jobs. Set the partition and time with sbatch's own variables, SBATCH_PARTITION
# and SBATCH_TIMELIMIT. STORYVAE is the program (default: storyvae).
# To save and stop, run `scancel --state=PENDING JOB` and then `scancel --signal=TERM JOB`. The first
# drops a sweep's waiting tasks, which no signal reaches. Plain scancel kills a job unsaved.
# Tested against a stand-in for sbatch; not yet run on a real cluster.
source "$(dirname "$0")/common.sh"

command=("${STORYVAE:-storyvae}" "$@" --distributed)
cpus=--cpus-per-task=${CPUS:-8}  # Some versions of srun do not inherit it.
if [[ $1 == sweep ]]; then
  runs=$("${command[@]}" --dry_run | wc -l)
  array=--array=0-$((runs - 1))
  job="$(quoted "${command[@]}" --launcher="srun $cpus") --task=\$SLURM_ARRAY_TASK_ID"
else
  job=$(quoted srun "$cpus" "${command[@]}")
fi

# JAX wants every GPU of a node visible to each task, so this avoids --gpus-per-task.
# SIGTERM comes two minutes before the time limit, and training saves.
launch sbatch --job-name=storyvae --nodes="${NODES:-1}" --ntasks-per-node="${GPUS:-1}" \
  --gpus-per-node="${GPUS:-1}" "$cpus" ${array:-} --signal=TERM@120 --requeue --open-mode=append \
  --wrap="exec $job"
