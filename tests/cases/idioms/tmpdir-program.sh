#!/bin/bash
# Prints: built and run
set -e
program=${TMPDIR:-/tmp}/program.$$
cp /bin/echo "$program"
"$program" built and run
rm "$program"
