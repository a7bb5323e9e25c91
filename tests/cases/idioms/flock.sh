#!/bin/bash
# Prints: 8
echo 0 > counter
for _ in $(seq 8); do
  flock "$IN_TMP/lock" sh -c 'echo $(($(cat counter) + 1)) > counter' &
done
wait
cat counter
