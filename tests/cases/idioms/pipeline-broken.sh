#!/bin/bash
# Prints: 141 0
set -o pipefail
yes | head -n 2
echo "${PIPESTATUS[@]}"
