# shellcheck shell=bash
# `timed NAME COMMAND...` runs the command, and prints how long it took.
timed() {
  local began=$SECONDS
  "${@:2}"
  echo "took $((SECONDS - began)) s: $1"
}
