#!/bin/sh
# PostgreSQL fills its shared buffers with pgbench's tables, and serves eight clients.
set -e
PATH=$(dirname "$(find /usr/lib/postgresql -name initdb | tail -n 1)"):$PATH
export PGDATA="$PWD/data" PGHOST="$PWD" PGDATABASE=postgres
initdb --no-sync --no-locale
pg_ctl start --wait -o "-h '' -k '$PWD' -c shared_buffers=300MB -c fsync=off"
trap 'pg_ctl stop --mode immediate' EXIT
pgbench --initialize --init-steps dtGp --scale 20 --unlogged-tables
pgbench --no-vacuum --client 8 --transactions 8000 --select-only
