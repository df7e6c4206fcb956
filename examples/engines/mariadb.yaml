# MariaDB 10.11 with GTID semi-synchronous replication. docs/engines.md walks through it, and lists its limits.
#
#   tablets: [{name: db, engine: mariadb, image: "mariadb:10.11", replicas: 3, storage: {size: 10Gi}}]
apiVersion: shardwright.io/v1alpha1
kind: Engine
metadata: {name: mariadb}
spec:
  coordination: Replication
  synchronous: true
  maxAcknowledgements: 1 # a semi-synchronous commit waits for one follower, however many there are
  port: 3306
  dataPath: /var/lib/mysql
  user: 999
  adminUser: root
  uri: mysql://{username}:{password}@{host}:{port}/{database}
  tlsUri: mysql://{username}:{password}@{host}:{port}/{database}?ssl-mode=VERIFY_IDENTITY&ssl-ca={caFile}
  initScripts: true

  # MariaDB takes any unique prefix for an option, hence the short patterns.
  reservedSettings:
    [autoset_*, bind_*, binlog_do*, binlog_format, binlog_i*, datadir, debug*, disable_*, enable_*, gtid_*, init_*,
     innodb_flush_log*, innodb_flush_m*, log_bin*, log_slave_*, loose_*, master_*, pid_file, port,
     read_only, relay_*, replicate_*, rpl_*, server_id, skip_*, slave_*, socket, sync_*, user, wsrep_*]
  liveSettings: [interactive_timeout, max_connections, wait_timeout]

  commands:
    initialize: {run: [./mariadb.sh, initialize]}
    check: {run: [./mariadb.sh, check]}
    backup: {run: [./mariadb.sh, backup]} # without a clone command, these two also make clones
    restore: {run: [./mariadb.sh, restore]}
    start: {run: [./mariadb.sh, start]}
    probe: {run: [./mariadb.sh, probe]}
    accounts: {run: [./mariadb.sh, accounts]}
    reload: {run: [./mariadb.sh, reload]}
    follow: {run: [./mariadb.sh, follow]}
    stopFollowing: {run: [./mariadb.sh, stop_following]}
    promote: {run: [./mariadb.sh, promote]}
    demote: {run: [./mariadb.sh, demote]}
    trim: {run: [./mariadb.sh, trim]}
    client: {run: [./mariadb.sh, client]}

  switchover:
    withCandidate: {command: [./switchover.sh]}
    withoutCandidate: {command: [./switchover.sh]}

  files:
    my.cnf: |
      [mariadbd]
      character_set_server = utf8mb4
      binlog_expire_logs_seconds = 86400
      {% for name, value in config | items %}
      {{ name }} = {{ value | quote }}
      {% endfor %}

      # The last value wins, so these stand whatever is above.
      datadir = {{ data | quote }}
      socket = {{ files }}/mariadb.sock
      pid_file = {{ files }}/mariadb.pid
      port = {{ port }}
      skip_name_resolve
      read_only
      skip_slave_start
      log_bin = binlog
      binlog_format = ROW
      log_slave_updates
      gtid_strict_mode
      relay_log = relay
      max_relay_log_size = 16M
      slave_net_timeout = 10
      sync_binlog = 1
      sync_relay_log = 1
      sync_relay_log_info = 1
      innodb_flush_log_at_trx_commit = 1
      # Nobody reads a write before a follower has it, and a commit waits a year rather than go on without one.
      rpl_semi_sync_master_wait_point = AFTER_SYNC
      rpl_semi_sync_master_wait_no_slave = ON
      rpl_semi_sync_master_timeout = 31536000000
      rpl_semi_sync_slave_kill_conn_timeout = 1
      {% if tls_cert %}
      ssl_cert = {{ tls_cert }}
      ssl_key = {{ tls_key }}
      require_secure_transport = {{ tls_required | int }}
      {% endif %}

    # One statement, so that a bad value changes nothing.
    reload.sql: |
      {% set live = ["interactive_timeout", "max_connections", "wait_timeout"] %}
      SET GLOBAL {{ live | join(" = DEFAULT, GLOBAL ") }} = DEFAULT
      {% for name, value in config | items if name | lower | replace("-", "_") in live %}
      , GLOBAL {{ name | replace("-", "_") }} = {{ value | int }}
      {% endfor %}

  scripts:
    mariadb.sh: |
      #!/bin/bash
      set -euo pipefail
      shopt -s inherit_errexit nullglob

      # The sequence number of the last GTID, which rises across leaders.
      POSITION="CAST(SUBSTRING_INDEX(@@gtid_binlog_pos, '-', -1) AS UNSIGNED)"

      # Logs in through the socket as the user that runs it. Nothing that it does is replicated, unless it says so.
      sql() {
        mariadb --no-defaults --socket="$SHARDWRIGHT_FILES/mariadb.sock" --user=mysql --batch --raw --skip-column-names \
          --binary-mode --max-allowed-packet=1G --default-character-set=utf8mb4 \
          --init-command="SET sql_mode = '', sql_log_bin = 0" "$@"
      }

      string() {
        local escaped=${1//\\/\\\\}
        printf "'%s'" "${escaped//\'/\'\'}"
      }

      identifier() { printf '\x60%s\x60' "${1//\`/\`\`}"; }

      start() {
        local id
        id=$(cksum <<<"$SHARDWRIGHT_POD_NAME")
        exec mariadbd --defaults-file="$SHARDWRIGHT_FILES/my.cnf" --server-id="${id% *}" "$@"
      }

      # Runs a function against a server that nobody else can reach.
      with_private_server() {
        start --skip-networking &
        until sql -e 'DO 0' 2>/dev/null; do
          kill -0 $!
          sleep 0.1
        done
        "$1"
        sql -e SHUTDOWN
        wait $!
      }

      create_database() {
        sql <<<"CREATE DATABASE $(identifier "$SHARDWRIGHT_DATABASE")"
        for script in "$SHARDWRIGHT_INIT_SCRIPTS"/*; do sql --database="$SHARDWRIGHT_DATABASE" <"$script"; done
      }

      initialize() {
        mariadb-install-db --no-defaults --datadir="$SHARDWRIGHT_DATA" --auth-root-socket-user=mysql \
          --skip-test-db --skip-name-resolve --force
        with_private_server create_database
      }

      backup() {
        exec mariadb-backup --no-defaults --backup --stream=xbstream --socket="$SHARDWRIGHT_FILES/mariadb.sock" \
          --user=mysql --datadir="$SHARDWRIGHT_DATA" --target-dir="$SHARDWRIGHT_FILES" --tmpdir="$SHARDWRIGHT_FILES"
      }

      # A copy has no binary log. The new one begins at the GTID that the copy was taken at.
      continue_log() {
        local at
        read -r _ _ at < <(cat "$SHARDWRIGHT_DATA"/*backup_binlog_info)
        sql <<<"RESET SLAVE ALL; RESET MASTER; SET GLOBAL gtid_binlog_state = $(string "$at")"
      }

      restore() {
        mbstream --extract --directory="$SHARDWRIGHT_DATA"
        mariadb-backup --no-defaults --prepare --target-dir="$SHARDWRIGHT_DATA"
        with_private_server continue_log
      }

      check() { mariadbd --defaults-file="$PWD/my.cnf" --help --verbose >/dev/null; }

      # SQL for whether an account is unlocked, and has a password.
      works() {
        echo "EXISTS (SELECT * FROM mysql.global_priv WHERE user = $(string "$1") AND host = '%'
          AND JSON_VALUE(priv, '$.authentication_string') = PASSWORD($(string "$2"))
          AND priv NOT LIKE '%\"account_locked\":true%')"
      }

      probe() {
        local state streaming=false stranded=false written=true
        state=$(sql --column-names --vertical <<<"SHOW SLAVE STATUS; SELECT IF(@@read_only, 'false', 'true') AS writable,
          $POSITION AS position, IF($(works root "$SHARDWRIGHT_ADMIN_PASSWORD")
          AND $(works "$SHARDWRIGHT_USERNAME" "$SHARDWRIGHT_PASSWORD"), 'false', 'true') AS changed")
        [[ $state == *'Slave_IO_Running: Yes'*'Slave_SQL_Running: Yes'* ]] && streaming=true
        [[ $state == *'Last_IO_Errno: 1236'* ]] && stranded=true
        [[ $state =~ writable:\ (true|false)[[:space:]]+position:\ ([0-9]+)[[:space:]]+changed:\ (true|false)$ ]]
        ((BASH_REMATCH[2] > 0)) || written=false
        printf '{"writable": %s, "position": %s, "accountsChanged": %s, "streaming": %s, "stranded": %s, "written": %s}\n' \
          "${BASH_REMATCH[@]:1}" $streaming $stranded $written
      }

      accounts() {
        local app pattern=${SHARDWRIGHT_DATABASE//\\/\\\\}
        app=$(string "$SHARDWRIGHT_USERNAME")
        # A grant takes _ and % for wildcards.
        pattern=${pattern//_/\\_}
        sql <<SQL
      CREATE USER IF NOT EXISTS root ACCOUNT LOCK;
      ALTER USER root IDENTIFIED BY $(string "$SHARDWRIGHT_ADMIN_PASSWORD") ACCOUNT UNLOCK;
      GRANT ALL ON *.* TO root WITH GRANT OPTION;
      REVOKE READ_ONLY ADMIN ON *.* FROM root;
      CREATE USER IF NOT EXISTS $app ACCOUNT LOCK;
      ALTER USER $app IDENTIFIED BY $(string "$SHARDWRIGHT_PASSWORD") ACCOUNT UNLOCK;
      GRANT ALL ON $(identifier "${pattern//%/\\%}") . * TO $app;
      SQL
        if [[ -n $SHARDWRIGHT_FORMER_USERNAME ]]; then
          app=$(string "$SHARDWRIGHT_FORMER_USERNAME")
          sql <<<"ALTER USER IF EXISTS $app ACCOUNT LOCK; KILL USER $app"
        fi
      }

      reload() {
        sql <reload.sql
        if [[ -n ${SHARDWRIGHT_TLS_CERT:-} ]]; then sql -e 'FLUSH LOCAL SSL'; fi
      }

      # The file and offset of the first transaction in the relay log that has not been applied, if there is one.
      first_unapplied() {
        local applied log events offset info
        applied=$(sql -e "SELECT $POSITION")
        for log in "$SHARDWRIGHT_DATA"/relay.[0-9]*; do
          # A crash can leave half an event at the end.
          events=$(sql --skip-raw -e "SHOW RELAYLOG EVENTS IN '${log##*/}'" 2>&1) || [[ $events == *'Wrong offset'* ]]
          while IFS=$'\t' read -r _ offset _ _ _ info; do
            [[ $info =~ GTID\ [0-9]+-[0-9]+-([0-9]+) ]]
            if ((BASH_REMATCH[1] > applied)); then
              echo "RELAY_LOG_FILE = '${log##*/}', RELAY_LOG_POS = $offset" && return
            fi
          done < <(grep -aP '^\S+\t\d+\tGtid\t' <<<"$events")
        done
      }

      # A follower acknowledges what is in its relay log, and in GTID mode MariaDB discards that rather than apply it.
      stop_following() {
        local rest state=''
        sql -e 'STOP SLAVE'
        rest=$(first_unapplied)
        if [[ -n $rest ]]; then
          sql -e "CHANGE MASTER TO MASTER_USE_GTID = no, $rest; START SLAVE SQL_THREAD"
          # 1594 is that half event.
          until [[ $state == *'has read all relay log'* || $state == *'Last_SQL_Errno: 1594'* ]]; do
            [[ $state == *'Slave_SQL_Running: No'* ]] && grep Last_SQL_Error: <<<"$state" >&2 && exit 1
            sleep 0.02
            state=$(sql --column-names --vertical -e 'SHOW SLAVE STATUS')
          done
        fi
        sql -e 'STOP SLAVE; RESET SLAVE ALL'
      }

      # Never enabled at start-up: recovery would then cut the binary log short.
      follow() {
        local user=root tls=0
        [[ ${SHARDWRIGHT_TLS_PEERS:-} == true ]] && tls=1
        [[ $SHARDWRIGHT_ACKNOWLEDGES == true ]] && user=sync:$SHARDWRIGHT_TERM:$SHARDWRIGHT_POD_NAME
        stop_following
        sql <<SQL
      SET @at = @@gtid_binlog_pos;
      SET GLOBAL rpl_semi_sync_slave_enabled = $SHARDWRIGHT_ACKNOWLEDGES, GLOBAL gtid_slave_pos = @at;
      CHANGE MASTER TO MASTER_HOST = $(string "$SHARDWRIGHT_LEADER_IP"), MASTER_USER = $(string "$user"),
        MASTER_PASSWORD = $(string "$SHARDWRIGHT_ADMIN_PASSWORD"), MASTER_USE_GTID = slave_pos, MASTER_CONNECT_RETRY = 1,
        MASTER_SSL = $tls, MASTER_SSL_CA = $(string "${SHARDWRIGHT_TLS_CA:-}");
      START SLAVE;
      SQL
      }

      # MariaDB counts any follower's acknowledgement, so only this term's sync set has accounts to give one with.
      promote() {
        local tablet user users="''"
        for tablet in $SHARDWRIGHT_SYNC_SET; do
          user=$(string "sync:$SHARDWRIGHT_TERM:$tablet")
          users+=", $user"
          sql <<<"GRANT REPLICATION SLAVE ON *.* TO $user IDENTIFIED BY $(string "$SHARDWRIGHT_ADMIN_PASSWORD")"
        done
        sql -e "SELECT CONCAT('DROP USER ', QUOTE(user), '; KILL USER ', QUOTE(user), ';')
          FROM mysql.global_priv WHERE user LIKE 'sync:%' AND user NOT IN ($users)" | sql
        sql -e "SET GLOBAL rpl_semi_sync_master_enabled = $SHARDWRIGHT_ACKNOWLEDGEMENTS; SET GLOBAL read_only = OFF"
      }

      # read_only waits for the commits under way, so that turning the wait off afterwards releases none.
      demote() {
        local behind="SELECT 1 FROM information_schema.processlist WHERE command = 'Binlog Dump' AND state NOT LIKE '%has sent all%'"
        sql <<<"SET GLOBAL read_only = ON; SET GLOBAL rpl_semi_sync_master_enabled = OFF; KILL USER $(string "$SHARDWRIGHT_USERNAME")"
        while [[ -n $(sql -e "$behind") ]] && ((SECONDS < 3)); do sleep 0.05; done
        sql -e 'KILL USER root'
      }

      # SQL for whether the key in a column is in a range.
      key_is_in() {
        local id
        id="COALESCE(SHA2(CONVERT($(identifier "$1") USING utf8mb4), 256), '')"
        echo "($id >= '${2%-*}' AND ('${2#*-}' = '' OR $id < '${2#*-}'))"
      }

      # Before a split the two ranges are the same, and it only checks.
      trim() {
        local -A keys=()
        local table tables column database
        database=$(string "$SHARDWRIGHT_DATABASE")
        tables=$(sql <<<"SELECT table_name
          FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name) WHERE table_schema = $database
          AND table_type = 'BASE TABLE' AND column_name = $(string "$SHARDWRIGHT_SHARDING_COLUMN")")
        while read -r table; do [[ -z $table ]] || keys[$table]=$SHARDWRIGHT_SHARDING_COLUMN; done <<<"$tables"
        if [[ -n $SHARDWRIGHT_SHARDING_COLUMN && ${#keys[@]} == 0 && $SHARDWRIGHT_KEY_RANGE == "$SHARDWRIGHT_PARENT_RANGE" ]]; then
          echo "sharding.column: no table has a column $SHARDWRIGHT_SHARDING_COLUMN; correct the name" >&2 && exit 1
        fi
        while IFS=$'\t' read -r table column; do [[ -z $table ]] || keys[$table]=$column; done <<<"$SHARDWRIGHT_SHARDING_TABLES"
        for table in "${!keys[@]}"; do trim_table "$table" "${keys[$table]}"; done
      }

      trim_table() {
        local count table own parents
        table=$(identifier "$SHARDWRIGHT_DATABASE").$(identifier "$1")
        own=$(key_is_in "$2" "$SHARDWRIGHT_KEY_RANGE") parents=$(key_is_in "$2" "$SHARDWRIGHT_PARENT_RANGE")
        if [[ $own == "$parents" ]]; then
          count=$(sql <<<"SELECT COUNT(*) FROM $table WHERE NOT $own")
          ((count == 0)) && return
          echo "$1 has $count rows whose $2 is outside $SHARDWRIGHT_KEY_RANGE; move them to their shard" >&2 && exit 1
        fi
        until [[ ${count:-} == 0 ]]; do
          count=$(sql <<<"SET sql_log_bin = 1, foreign_key_checks = 0; SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
            DELETE FROM $table WHERE $parents AND NOT $own LIMIT 10000; SELECT ROW_COUNT()")
          sleep 0.1
        done
      }

      client() {
        MYSQL_PWD=$SHARDWRIGHT_PASSWORD exec mariadb --no-defaults --socket="$SHARDWRIGHT_FILES/mariadb.sock" \
          --user="$SHARDWRIGHT_USERNAME" --database="$SHARDWRIGHT_DATABASE" "$@"
      }

      "$@"

    # Runs while nobody takes writes. It fails the request unless the candidate, or any other tablet, has every one.
    switchover.sh: |
      #!/bin/bash
      set -euo pipefail

      position() {
        MYSQL_PWD=$SHARDWRIGHT_ADMIN_PASSWORD mariadb --no-defaults --host="$1" --user=root --connect-timeout=2 \
          ${SHARDWRIGHT_TLS_CA:+--ssl-ca="$SHARDWRIGHT_TLS_CA"} \
          --batch --skip-column-names -e "SELECT CONCAT('at ', @@gtid_binlog_pos) WHERE @@read_only"
      }

      end=$(position "$SHARDWRIGHT_LEADER_IP")
      for address in ${SHARDWRIGHT_CANDIDATE_IP:-$(getent hosts "${SHARDWRIGHT_LEADER_FQDN#*.}" | cut -d' ' -f1)}; do
        if [[ $address != "$SHARDWRIGHT_LEADER_IP" && -n $end && $(position "$address") == "$end" ]]; then
          echo "$address is $end, like $SHARDWRIGHT_LEADER_NAME"
          exit
        fi
      done
      echo "nobody who could take over is ${end:-at a known position}, like $SHARDWRIGHT_LEADER_NAME" >&2
      exit 1
