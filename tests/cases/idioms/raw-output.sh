#!/bin/bash
# Prints: café
printf 'caf\303\251\n10%%\r100%%\n\0\377'
head -c 70000 /dev/zero | tr '\0' x
printf 'no newline' >&2
