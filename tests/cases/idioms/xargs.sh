#!/bin/bash
# Prints: 12
seq 12 | xargs -P 4 -I {} sh -c 'echo $(({} * {})) > square.{}'
find . -name 'square.*' | wc -l
