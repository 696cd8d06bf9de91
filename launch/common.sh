# Sourced by each launcher. It takes a leading --dry-run off the arguments.
set -euo pipefail

dry_run=
if [[ ${1:-} == --dry-run ]]; then
  dry_run=1
  shift
fi

# Prints the launcher's opening comment.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# Its arguments as one line that any POSIX shell reads back unchanged.
quoted() {
  local word line= quote="'\\''"
  for word; do
    if [[ ! $word =~ ^[A-Za-z0-9_./:=,@+-]+$ ]]; then
      word=${word//\'/$quote}  # Inside double quotes, bash 3.2 reads a replacement differently.
      word="'$word'"
    fi
    line+="$word "
  done
  printf '%s\n' "${line% }"
}

# Becomes the command, so that signals reach it. A dry run prints it.
launch() {
  if [[ $dry_run ]]; then quoted "$@"; else exec "$@"; fi
}

if [[ $# == 0 || $1 == --help ]]; then usage; fi
