# shellcheck shell=bash
# Plain servers and routers on loopback. Use these within scripts/pod, which ends them all when its program ends.

WORK=/.shardwright/run
export PGHOST=127.0.0.1 PGUSER=app PGPASSWORD=secret PGDATABASE=app

# start_server PORT [SETTING...]: role app may make databases and roles, and owns database app.
start_server() {
  initdb --no-sync --auth scram-sha-256 --encoding UTF8 --locale C.UTF-8 --username shardwright_agent \
    --pwfile <(echo "$PGPASSWORD") "$WORK/$1" >/dev/null
  pg_ctl start --silent --pgdata "$WORK/$1" --log "$WORK/$1.log" \
    --options "-p $1 -k $WORK --max_prepared_transactions=100 --max_locks_per_transaction=1000 ${*:2}"
  psql --quiet --port "$1" --username shardwright_agent postgres \
    --command "CREATE ROLE app LOGIN CREATEDB CREATEROLE PASSWORD '${verifier:-$PGPASSWORD}'" --command 'CREATE DATABASE app OWNER app'
  # A router logs in to all shards with one salt.
  verifier=$(psql -At --port "$1" --username shardwright_agent --command "SELECT rolpassword FROM pg_authid WHERE rolname = 'app'")
}

# start_router PROFILE PORT SHARDING-AS-JSON SHARD-PORT...: its process id is in $! afterwards.
start_router() {
  "$(built "$1")/examples/loopback" "${@:2}" &
  await psql --port "$2" --command SELECT
}
