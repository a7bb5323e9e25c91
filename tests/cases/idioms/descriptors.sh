#!/bin/bash
# Prints: through /dev/stdout
exec 3> third
echo direct >&3
echo by name >> /dev/fd/3
exec 3>&-
echo through /dev/stdout >> /dev/stdout
echo through /dev/stderr >> /dev/stderr
{ echo swapped >&2; } 3>&1 1>&2 2>&3
