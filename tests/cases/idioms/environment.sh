#!/bin/bash
# Prints: two words
printenv FROM_CALLER
id -un
id -G | tr ' ' '\n' | grep -c "^$(id -g)$"
[ "$PWD" = "$(pwd -P)" ] && basename "$PWD"
