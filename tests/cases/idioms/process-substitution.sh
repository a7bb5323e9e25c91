#!/bin/bash
# Prints: 3a4
# Status: 1
paste <(seq 2) <(seq 3 4)
while read -r line; do echo "read $line"; done < <(seq 2)
diff <(seq 3) <(seq 4)
