#!/bin/bash
# Prints: given
set -e
cat "$IN_TMP/given"
echo result > "$IN_TMP/result"
mv "$IN_TMP/given" "$IN_TMP/taken"
