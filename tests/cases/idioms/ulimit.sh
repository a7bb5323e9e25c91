#!/bin/bash
# Prints: 500
ulimit -Sn
ulimit -Ss
(ulimit -f 1; trap '' XFSZ; head -c 5000 /dev/zero > cut 2> /dev/null; echo "status $?")
