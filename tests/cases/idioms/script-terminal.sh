#!/bin/bash
# Prints: a terminal
script -qec 'test -t 1 && echo a terminal > /dev/tty' /dev/null < /dev/null | tr -d '\r'
