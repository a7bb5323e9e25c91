#!/bin/bash
# Prints: 5050
directory=$(mktemp -d)
mkfifo "$directory/pipe"
seq 100 > "$directory/pipe" &
awk '{ sum += $1 } END { print sum }' "$directory/pipe"
wait
rm -r "$directory"
