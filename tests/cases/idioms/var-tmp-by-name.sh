#!/bin/bash
# Prints: given
set -e
cat "$IN_VAR_TMP/given"
mkdir "$IN_VAR_TMP/cache"
echo result > "$IN_VAR_TMP/cache/result"
