#!/usr/bin/env bash
# usage: [PRESETS="cvae_cache cvae"] [SEEDS="0 1 2"] [SCALE=small] [VIA=local|slurm|tpu] \
#          launch/sweep.sh [--dry-run] DATA ROOT [FLAG...]
# `storyvae sweep --train_only`, with its lists from the environment. --notrain_only also scores.
source "$(dirname "$0")/common.sh"
[[ $# -ge 2 && ${VIA:=local} =~ ^(local|slurm|tpu)$ ]] || usage

commas() { tr -s '[:space:]' , <<<"$1" | sed 's/^,//; s/,$//'; }

exec "$(dirname "$0")/$VIA.sh" ${dry_run:+--dry-run} sweep --train_only \
  --presets="$(commas "${PRESETS:-cvae_cache}")" --seeds="$(commas "${SEEDS:-0 1 2}")" \
  --scale="${SCALE:-small}" --data="$1" --root="$2" "${@:3}"
