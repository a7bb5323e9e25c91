#!/bin/bash
# Prints: 100000
set -o pipefail
seq 100000 | sort -R -S 200K | sort -n -S 200K | tail -n 1
