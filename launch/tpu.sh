#!/usr/bin/env bash
# usage: TPU=NAME ZONE=ZONE launch/tpu.sh [--dry-run] (train | generate | sweep | stop) [FLAG...]
# Runs the command on every worker of an existing Cloud TPU VM. Each needs storyvae installed and
# the data at the same path. On a pod, the workdir must be shared, such as gs://bucket/run.
# An ssh command gets no login shell, so a virtual environment and ~/.local/bin are not on its PATH.
# If storyvae is in one of those, set STORYVAE to its full path on the workers.
# The job outlives the connection, so Ctrl-C stops only its output; `stop` makes it save and end.
# Tested against a stand-in for gcloud; not yet run on a real TPU.
source "$(dirname "$0")/common.sh"
[[ ${TPU:-} && ${ZONE:-} ]] || usage

worker=$(grep -v '^#' "$(dirname "$0")/tpu_worker.sh")
if [[ $1 == stop ]]; then job=(stop); else
  job=("$(date +%Y%m%d-%H%M%S)-$$" "${STORYVAE:-storyvae}" "$@" --distributed)
fi
launch gcloud compute tpus tpu-vm ssh "$TPU" --zone="$ZONE" --worker=all \
  --command="$(quoted sh -c "$worker" tpu_worker "${job[@]}")"
