#!/bin/bash
# Prints: before
# Status: 143
echo before
kill $$
sleep 600
