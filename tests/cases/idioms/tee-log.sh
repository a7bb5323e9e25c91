#!/bin/bash
# Prints: final
exec > >(tee log) 2>&1
seq 200000
echo final
