#!/bin/bash
# Prints: data
set -e -o pipefail
stage=$(mktemp -d)
mkdir "$stage/set"
echo data > "$stage/set/file"
ln "$stage/set/file" "$stage/set/hard"
ln -s file "$stage/set/soft"
tar -cz -C "$stage" set | tar -xz
rm -r "$stage"
cat set/soft
