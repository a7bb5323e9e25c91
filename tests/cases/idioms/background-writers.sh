#!/bin/bash
# Prints: 400
for writer in 1 2 3 4; do
  for line in $(seq 100); do echo "$writer $line" >> unsorted; done &
done
wait
sort -o sorted unsorted && rm unsorted
wc -l < sorted
