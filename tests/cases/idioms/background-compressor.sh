#!/bin/bash
# Prints: written
seq 200000 > >(gzip -n > numbers.gz)
echo written
