#!/bin/bash
# Prints: stopping the helper
# Status: 143
trap 'echo stopping the helper; kill 0' EXIT
sleep 600 &
until [ "$(< /proc/$!/comm)" = sleep ]; do sleep 0.01; done
