#!/bin/sh
# Redis takes in values of 16 KB, serves them, and must still have them.
set -e
redis-server --port 0 --unixsocket redis --save '' &
trap 'redis-cli -s redis shutdown nosave' EXIT
until redis-cli -s redis ping; do sleep 0.1; done
timeout 120 redis-benchmark -q -s redis -c 4 -t set -d 16000 -n 22000 -r 100000000
timeout 120 redis-benchmark -q -s redis -c 4 -t get -n 100000 -r 100000000
test "$(redis-cli -s redis dbsize)" -gt 21000
