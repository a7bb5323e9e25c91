#!/bin/bash
# Prints: heard HUP INT QUIT TERM USR1 USR2 ALRM
heard=
for signal in HUP INT QUIT TERM USR1 USR2 ALRM; do
  trap "heard+=' $signal'" $signal
  kill -$signal $$
done
echo "heard$heard"
