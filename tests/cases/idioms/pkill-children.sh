#!/bin/bash
# Prints: 2 ended with 143 143
sleep 600 & first=$!
sleep 600 & second=$!
until [ "$(pgrep -c -P $$ -x sleep)" = 2 ]; do :; done
count=$(pkill -c -P $$ -x sleep)
wait $first; status=$?
wait $second
echo "$count ended with $status $?"
