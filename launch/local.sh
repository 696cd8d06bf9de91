#!/usr/bin/env bash
# usage: launch/local.sh [--dry-run] COMMAND [FLAG...]
# Runs a storyvae command on every device of this machine.
# STORYVAE is the program (default: storyvae).
source "$(dirname "$0")/common.sh"

launch "${STORYVAE:-storyvae}" "$@"
