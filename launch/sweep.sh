#!/usr/bin/env bash
# usage: [PRESETS="cvae_cache cvae"] [SEEDS="0 1 2"] [SCALE=small] [VIA=local|slurm|tpu] \
#          launch/sweep.sh [--dry-run] DATA ROOT [FLAG...]
# Trains each preset with each seed, in ROOT/PRESET-SCALE-SEED. Run it again to resume.
# Tested against stand-in commands; not yet run on a real cluster.
source "$(dirname "$0")/common.sh"
[[ $# -ge 2 && ${VIA:=local} =~ ^(local|slurm|tpu)$ ]] || usage

for preset in ${PRESETS:-cvae_cache}; do
  for seed in ${SEEDS:-0 1 2}; do
    "$(dirname "$0")/$VIA.sh" ${dry_run:+--dry-run} train --config="$preset,${SCALE:-small}" \
      --config.train.seed="$seed" --data="$1" --workdir="${2%/}/$preset-${SCALE:-small}-$seed" "${@:3}"
  done
done
