#!/bin/bash
# Prints: cleaned up after 3
# Status: 3
work=$(mktemp -d)
trap 'status=$?; rm -r "$work" && echo "cleaned up after $status"' EXIT
touch "$work/part"
exit 3
