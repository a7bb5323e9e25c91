#!/bin/bash
# Prints: the server has stopped
mkfifo news
nohup setsid bash -c 'trap "echo the server has stopped; exit" TERM; echo $$ > pid; echo up; while :; do sleep 0.01; done' > news 2>&1 &
exec 3< news
read -r -u 3
kill "$(< pid)"
cat <&3
rm news pid
