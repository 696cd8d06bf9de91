#!/usr/bin/env bash
# usage: TPU=NAME ZONE=ZONE launch/tpu.sh [--dry-run] (train | generate) [FLAG...]
# Runs the command on every worker of an existing Cloud TPU VM. Each needs storyvae installed and
# the data at the same path, and the workdir must be shared, such as gs://bucket/run.
# Tested against a stand-in for gcloud; not yet run on a real TPU.
source "$(dirname "$0")/common.sh"
[[ ${TPU:-} && ${ZONE:-} ]] || usage

launch gcloud compute tpus tpu-vm ssh "$TPU" --zone="$ZONE" --worker=all \
  --command="$(quoted "${STORYVAE:-storyvae}" "$@" --distributed)"
