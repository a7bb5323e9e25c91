#!/bin/bash
# Prints: statuses 0 5 7
pids=()
for status in 0 5 7; do
  (exit $status) &
  pids+=($!)
done
printf statuses
for pid in "${pids[@]}"; do
  wait "$pid"
  printf ' %s' $?
done
echo
