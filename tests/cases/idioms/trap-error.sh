#!/bin/bash
# Prints: failed on line 7
# Status: 1
set -e
trap 'echo "failed on line $LINENO"' ERR
echo warning >&2
false
echo not reached
