#!/bin/bash
# Prints: before
# Status: 137
echo before | tee partial
kill -KILL $$
