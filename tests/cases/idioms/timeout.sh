#!/bin/bash
# Prints: 124 0
timeout 0.1 sleep 600
late=$?
timeout 600 true
echo "$late $?"
