# shellcheck shell=bash
# Stand-ins for the images that only some tests need.

# shellcheck source=scripts/lib/debian.sh
source "${BASH_SOURCE[0]%/*}/debian.sh"

# Unpacked rather than installed, which would start a server on the host.
stand_in_mariadb() {
  local root stage package programs
  root=$(new_root) stage=$(mktemp -d)
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends --download-only --reinstall -o "Dir::Cache::archives=$stage" \
    -o APT::Sandbox::User=root mariadb-{server,client}{,-core} mariadb-backup
  for package in "$stage"/*.deb; do dpkg-deb -x "$package" "$stage"; done
  add_userland "$root"
  add_user "$root" mysql /var/lib/mysql
  programs=("$stage"/usr/bin/{mariadb,mariadb-{backup,dump,install-db},mbstream,my_print_defaults})
  cp "${programs[@]}" /bin/hostname "$root/usr/bin/"
  cp "$stage/usr/sbin/mariadbd" "$root/usr/sbin/"
  mkdir -p "$root/usr/share"
  find "$stage/usr/share" -maxdepth 1 '(' -name mysql -o -name mariadb ')' -exec cp -r {} "$root/usr/share/" ';'
  LD_LIBRARY_PATH=$(echo "$stage"/{usr/,}lib/*-linux-gnu | tr ' ' :) \
    copy_libraries "$root" "$stage" "" "${programs[@]}" "$stage/usr/sbin/mariadbd"
  pack "$root" "$1" "$(image_config "" mariadbd | with_volume /var/lib/mysql)" "$2"
  rm -rf "$stage"
}

stand_in_pgbouncer() {
  local root stage package
  root=$(busybox_root) stage=$(mktemp -d)
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends --download-only --reinstall -o "Dir::Cache::archives=$stage" \
    -o APT::Sandbox::User=root pgbouncer
  for package in "$stage"/*.deb; do dpkg-deb -x "$package" "$stage"; done
  cp "$stage/usr/sbin/pgbouncer" "$root/usr/sbin/"
  LD_LIBRARY_PATH=$(echo "$stage"/{usr/,}lib/*-linux-gnu | tr ' ' :) copy_libraries "$root" "$stage" "" "$stage/usr/sbin/pgbouncer"
  pack "$root" "$1" "$(image_config "" pgbouncer)" "$2"
  rm -rf "$stage"
}

# Debian 13's, which follows prepared statements, with that release's libraries.
stand_in_recent_pgbouncer() {
  local root
  root=$(busybox_root)
  apt-get update -qq
  unpack_debian trixie "$root" pgbouncer
  pack "$root" "$1" "$(image_config "" pgbouncer)" "$2"
}

stand_in_airflow() {
  local root python=$CACHE/conda-airflow until
  # Airflow leaves most dependencies open, so they are taken as they stood when it was released.
  case ${1##*:} in
    3.1.8) until=2026-03-13 ;;
    3.2.1) until=2026-04-24 ;;
  esac
  conda_create "$python" python=3.12 uv
  "$python/bin/uv" pip install --quiet --python "$python/bin/python" --exclude-newer "$until" --link-mode copy \
    --cache-dir "$CACHE/uv" "apache-airflow[celery,fab,postgres,redis]==${1##*:}"
  # Checked by content, since packing resets every file's time.
  "$python/bin/python" -m compileall -qq -f -j 0 --invalidation-mode unchecked-hash "$python/lib" || true
  root=$(new_root)
  add_userland "$root"
  echo airflow:x:50000:0::/opt/airflow:/bin/bash >>"$root/etc/passwd"
  install -d -m 1777 "$root/opt/airflow" "$root/opt/airflow/dags"
  copy_libraries "$root" /none /none "$python/bin/python" /usr/lib/*-linux-gnu/lib{dl.so.2,rt.so.1,resolv.so.2,util.so.1}
  cp -L /usr/lib/*-linux-gnu/lib{dl.so.2,rt.so.1,resolv.so.2,util.so.1} "$root"/usr/lib/*-linux-gnu/
  rm -rf "$python"/{include,conda-meta,bin/uv*} "$root$python"
  mkdir -p "$root${python%/*}" && mv "$python" "$root$python"
  # Like the official entrypoint, it takes Airflow's commands with or without the program's name.
  install /dev/stdin "$root/entrypoint" <<'SH'
#!/bin/bash
[[ $1 == airflow ]] && shift
exec airflow "$@"
SH
  pack "$root" "$1" "$(image_config ":$python/bin" |
    jq '.Env += ["AIRFLOW_HOME=/opt/airflow"] | .Entrypoint = ["/entrypoint"] | .User = "50000"')" "$2"
}

# PostgreSQL with Debian's pgBackRest, which has libraries of its own.
stand_in_backup_peers() {
  local root own
  root=$(mktemp -d) own=$(debian_program pgbackrest=2.55)
  tar -xOf "$(cached_image postgres "docker.io/library/postgres:${1##*:}")" layer.tar | tar -C "$root" -x
  mkdir -p "$root/pgbackrest" && cp -a "$own"/{bin,root} "$root/pgbackrest"
  # pgBackRest starts its workers by its own name, which has to lead through the wrapper.
  sed -i "s|$own|/pgbackrest|g; s|--library-path|--argv0 /pgbackrest/bin/pgbackrest &|" "$root/pgbackrest/bin/pgbackrest"
  pack "$root" "$1" "$(image_config ":/usr/lib/postgresql/${1##*:}/bin:/pgbackrest/bin" postgres)" "$2"
}

stand_in_etcd_with_shell() {
  local root
  root=$(busybox_root)
  add_etcd "$root"
  pack "$root" "$1" "$(image_config "" sh)" "$2"
}

# Not YTsaurus at all: servers that open the two ports in their config file, and tools that print their arguments.
stand_in_ytsaurus_mock() {
  local root server
  root=$(busybox_root)
  mkdir -p "$root/www/orchid" && touch "$root/www/orchid/service"
  for server in master node scheduler discovery controller-agent http-proxy proxy; do
    install /dev/stdin "$root/usr/bin/ytserver-$server" <<'SH'
#!/bin/sh -e
port=$(cat "$2")
trap exit TERM
httpd -f -h /www -p "$port" &
httpd -f -h /www -p $((port + 1000)) &
wait
SH
  done
  install /dev/stdin "$root/usr/bin/yt" <<'SH'
#!/bin/sh -e
test -f "$YT_DRIVER_CONFIG_PATH"
echo "${0##*/} $*" >&2
SH
  ln -s yt "$root/usr/bin/init_operation_archive"
  pack "$root" "$1" "$(image_config "" sh)" "$2"
}
