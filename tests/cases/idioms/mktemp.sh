#!/bin/bash
# Prints: 600 700 result
set -e
file=$(mktemp) directory=$(mktemp -d)
echo result > "$file"
echo "$(stat -c %a "$file") $(stat -c %a "$directory") $(< "$file")"
mv "$file" result
rmdir "$directory"
