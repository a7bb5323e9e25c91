#!/bin/bash
# Prints: answer 42
coproc doubler { read -r number; echo "answer $((number * 2))"; read -r; }
echo 21 >&"${doubler[1]}"
read -r line <&"${doubler[0]}"
echo >&"${doubler[1]}"
wait
echo "$line"
