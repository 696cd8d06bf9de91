# What tpu.sh runs on each worker: `stop`, or a job's name and its command.
# gcloud runs it again when ssh drops. A job whose folder exists is then only followed.
jobs=$HOME/.storyvae-jobs
mkdir -p "$jobs"
if [ "$1" = stop ]; then
  flock -n "$jobs/lock" echo "No job is running." || kill "$(cat "$jobs/running")"
  exit
fi
job=$jobs/$1
shift
if ! command -v "$1" >/dev/null; then
  echo "error: $1 is not on the PATH of ssh on $(hostname); set STORYVAE to its full path there."
  exit 127
fi
if mkdir "$job" 2>/dev/null; then
  : >"$job/log"
  jobs=$jobs job=$job setsid sh -c '
    if flock -n 9; then
      "$@" &
      echo $! >"$jobs/running"
      wait $!
    else
      echo "error: another job holds this TPU; wait, or run launch/tpu.sh stop."
      false
    fi
    echo $? >"$job/status"' sh "$@" 9>"$jobs/lock" </dev/null >>"$job/log" 2>&1 &
  echo $! >"$job/pid"
fi
tail -n +1 -f -s 0.2 --pid="$(cat "$job/pid")" "$job/log"
exit "$(cat "$job/status")"
