#!/bin/bash
# Prints: no input
while read -r line; do echo "$line"; done
[ -t 0 ] || [ -t 1 ] || echo no input
