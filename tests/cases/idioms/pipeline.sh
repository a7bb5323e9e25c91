#!/bin/bash
# Prints: 1000 9
seq 10000 | rev | cut -c1 | sort | uniq -c | awk '{ print $1, $2 }' | tee counts | tail -n 1
