#!/bin/bash
# Prints: alive, stopped, ended with 143, gone
sleep 600 &
child=$!
until [ "$(< /proc/$child/comm)" = sleep ]; do sleep 0.01; done
kill -0 $child && printf alive
kill -STOP $child && until grep -q 'State:.T' /proc/$child/status; do sleep 0.01; done && printf ', stopped'
kill -CONT $child
kill $child
wait $child
printf ', ended with %s' $?
kill -0 $child 2> /dev/null || echo ', gone'
