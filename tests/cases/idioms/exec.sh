#!/bin/bash
# Prints: same process
# Status: 42
exec sh -c '[ $$ = $0 ] && echo same process; exit 42' $$
