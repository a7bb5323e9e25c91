#!/bin/bash
# Prints: ./own/
mkdir own
export TMPDIR=./own
file=$(sh -c mktemp) && rm "$file" && echo "${file%tmp.*}"
