#!/bin/bash
# Prints: given staged
set -e
file=$(mktemp -p /dev/shm)
echo staged > "$file"
echo "$(< "$IN_DEV_SHM/given") $(< "$file")"
rm "$file"
