# shellcheck shell=bash
# Image archives, assembled without a container engine or a registry.

# pack ROOT TAG CONFIG-JSON ARCHIVE: one layer, the same for the same files.
pack() {
  local root=$1 tag=$2 config=$3 archive=$4 stage digest
  stage=$(mktemp -d)
  chmod 755 "$root"
  tar -C "$root" --sort=name --mtime=@0 --numeric-owner -cf "$stage/layer.tar" .
  digest=$(sha256sum "$stage/layer.tar" | cut -d' ' -f1)
  jq -n --arg layer "sha256:$digest" --arg arch "$(architecture)" --argjson config "$config" \
    '{architecture: $arch, os: "linux", config: $config, rootfs: {type: "layers", diff_ids: [$layer]}}' >"$stage/config.json"
  jq -n --arg tag "$tag" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$stage/manifest.json"
  tar -C "$stage" -cf "$archive.part" config.json manifest.json layer.tar
  mv "$archive.part" "$archive"
  rm -rf "$stage" "$root"
}

# A root file system with Debian's merged /usr.
new_root() {
  local root directory
  root=$(mktemp -d)
  mkdir -p "$root"/{etc,usr/{bin,sbin,lib,lib64,local/bin}}
  mkdir -m 1777 "$root/tmp"
  for directory in bin sbin lib lib64; do ln -s "usr/$directory" "$root/$directory"; done
  printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/:/bin/false >"$root/etc/passwd"
  printf '%s\n' root:x:0: nogroup:x:65534: >"$root/etc/group"
  echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
  echo "$root"
}

libraries() { { ldd "$@" 2>/dev/null || true; } | grep -oP '/\S+(?= \(0x)' | xargs -r realpath -s | sort -u; }

# copy_libraries ROOT CONDA-PREFIX TARGET-PREFIX FILE...: what FILEs link to, conda's moved under the target prefix.
copy_libraries() {
  local root=$1 from=$2 to=$3 library
  shift 3
  libraries "$@" | while read -r library; do install -D "$library" "$root${library/#$from/$to}"; done
}

# Debian's shells and basic tools, as the official Debian-based images have them.
add_userland() {
  local root=$1 programs
  mapfile -t programs < <(dpkg -L bash dash coreutils grep sed findutils | grep -E '^(/usr)?/bin/.')
  cp -L "${programs[@]}" /usr/bin/getent "$root/usr/bin/"
  copy_libraries "$root" /none /none "${programs[@]}"
  mkdir -p "$root/usr/lib/locale" && cp -r /usr/lib/locale/C.utf8 "$root/usr/lib/locale/"
}

# add_user ROOT NAME HOME [ID]
add_user() {
  local id=${4:-999}
  echo "$2:x:$id:$id::$3:/bin/sh" >>"$1/etc/passwd"
  echo "$2:x:$id:" >>"$1/etc/group"
  install -d -o "$id" -g "$id" -m 1777 "$1$3"
}

# The runtime mounts a throwaway directory at each such path, unless the pod mounts something exactly there.
with_volume() { jq --arg path "$1" '.Volumes[$path] = {}'; }

image_config() {
  jq -n --arg path "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin$1" --args \
    '{Env: [$path], Cmd: $ARGS.positional}' "${@:2}"
}

stand_in_pause() {
  local root
  root=$(mktemp -d)
  cp /bin/busybox "$root/"
  pack "$root" "$1" '{"Entrypoint": ["/busybox", "sleep", "inf"]}' "$2"
}

busybox_root() {
  local root applet
  root=$(new_root)
  cp /bin/busybox "$root/bin/"
  for applet in $(/bin/busybox --list); do [[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"; done
  echo "$root"
}

stand_in_busybox() { pack "$(busybox_root)" "$1" "$(image_config "" sh)" "$2"; }

add_etcd() {
  cp /usr/bin/{etcd,etcdctl} "$1/usr/local/bin/"
  copy_libraries "$1" /none /none /usr/bin/{etcd,etcdctl}
}

# No shell, like the original.
stand_in_etcd() {
  local root
  root=$(new_root)
  add_etcd "$root"
  pack "$root" "$1" "$(image_config "" /usr/local/bin/etcd)" "$2"
}

# A tag that ends in -alpine has Alpine's user, though not its C library.
stand_in_postgres() {
  local root major=${1##*:} conda=$CACHE/conda-postgres id=999 volume=/var/lib/postgresql prefix programs modules
  if [[ $major == *-alpine ]]; then major=${major%-alpine} id=70; fi
  prefix=/usr/lib/postgresql/$major
  # Like the official programs, conda's find their files after a move, but only if installed to a path as long as their build's.
  while ((${#conda} < 255)); do conda+=_; done
  conda_create "$conda" "postgresql=$major"
  root=$(new_root)
  add_userland "$root"
  add_user "$root" postgres /var/lib/postgresql "$id"
  if ((major < 18)); then
    volume+=/data
    install -d -o "$id" -g "$id" -m 1777 "$root$volume"
  fi
  mkdir -p "$root$prefix"/{bin,lib,share}
  programs=("$conda"/bin/{postgres,initdb,psql,pgbench,createdb,createuser,dropdb,dropuser,vacuumdb} "$conda"/bin/pg_*)
  mapfile -t modules < <(jq -r --arg at "$conda/" '.files[] | select(test("^lib/[^/]+\\.so$")) | $at + .' "$conda"/conda-meta/{postgresql,libpq}-*.json)
  cp "${programs[@]}" "$root$prefix/bin/"
  cp "${modules[@]}" "$root$prefix/lib/"
  cp -r "$conda"/share/{*.sql,*.sample,*.bki,*.txt,extension,timezone*,tsearch_data,zoneinfo} "$root$prefix/share/"
  copy_libraries "$root" "$conda" "$prefix" "${programs[@]}" "${modules[@]}"
  # The programs look for time zones where conda put them.
  mkdir -p "$root${conda%/*}" && ln -s "$prefix" "$root$conda"
  pack "$root" "$1" "$(image_config ":$prefix/bin" postgres | with_volume "$volume")" "$2"
  rm -rf "$conda"
}

# key_value_root valkey|redis VERSION
key_value_root() {
  local root conda=$CACHE/conda-$1
  conda_create "$conda" "$1-server=$2"
  root=$(new_root)
  add_userland "$root"
  add_user "$root" "$1" /data
  cp "$conda/bin/$1"-{server,cli,benchmark} "$root/usr/local/bin/"
  ln -s "$1-server" "$root/usr/local/bin/$1-check-aof"
  copy_libraries "$root" "$conda" /usr/local "$conda/bin/$1"-{server,cli,benchmark}
  rm -rf "$conda"
  echo "$root"
}

stand_in_valkey() { pack "$(key_value_root valkey "${1##*:}")" "$1" "$(image_config "" valkey-server)" "$2"; }

# With two modules that do nothing, where the official image has its own.
stand_in_redis() {
  local root module config
  root=$(key_value_root redis "${1##*:}") config=$(image_config "" redis-server)
  mkdir -p "$root/usr/local/lib/redis/modules"
  for module in first second; do
    cc -shared -fPIC -x c -o "$root/usr/local/lib/redis/modules/$module.so" - <<C
int RedisModule_OnLoad(int (**context)(const char *, void *)) {
  void (*introduce)(void *, const char *, int, int);
  context[0]("RedisModule_SetModuleAttribs", &introduce);
  introduce(context, "$module", 1, 1);
  return 0;
}
C
  done
  [[ ${1##*:} == 8* ]] || config=$(with_volume /data <<<"$config")
  pack "$root" "$1" "$config" "$2"
}

# shellcheck source=scripts/lib/applications.sh
source "${BASH_SOURCE[0]%/*}/applications.sh"

# cached_image KIND TAG: prints the archive's path, making it if its recipe has changed since.
cached_image() {
  local kind=$1 tag=$2 archive recipe
  recipe=$(declare -f "stand_in_$kind" pack {new,busybox,key_value}_root copy_libraries add_{userland,user,etcd} image_config with_volume | cksum)
  archive=$CACHE/images/$kind-${tag##*:}-${recipe% *}.tar
  if [[ ! -f $archive ]]; then
    mkdir -p "$CACHE/images" && rm -f "$CACHE/images/$kind-${tag##*:}"-[0-9]*.tar
    if [[ $kind =~ postgres|valkey|redis|airflow ]] && ! conda_client >/dev/null; then
      say "No conda client to assemble $tag from: pulling the official image"
      buildah pull --quiet "$tag" >&2
      buildah push --quiet "$tag" "docker-archive:$archive:$tag" >&2
    else
      say "Assembling a stand-in for $tag"
      "stand_in_$kind" "$tag" "$archive" >&2
    fi
  fi
  echo "$archive"
}

# load_binary FILE NAME TAG: loads a static program alone, as the Dockerfile's last stage has it.
load_binary() {
  local root tag=${3##*:} archive
  archive=$CACHE/images/$2-${tag%-*}.tar
  root=$(mktemp -d)
  install -s "$1" "$root/$2"
  pack "$root" "$3" "{\"Entrypoint\": [\"/$2\"], \"User\": \"65532:65532\"}" "$archive"
  "${BASH_SOURCE[0]%/*}/../sandbox" load "$archive"
}

# load_guarded_etcd FILE: the etcd that installs here, behind tests/support/gateway.rs, which answers as later ones do.
load_guarded_etcd() {
  local root archive=$CACHE/images/guarded-etcd.tar
  root=$(new_root)
  add_etcd "$root"
  mv "$root"/usr/local/bin/etcd{,-unguarded}
  install -s "$1" "$root/usr/local/bin/etcd"
  pack "$root" localhost/guarded-etcd:sandbox "$(image_config "" etcd)" "$archive"
  "${BASH_SOURCE[0]%/*}/../sandbox" load "$archive"
}

# The stand-in for PostgreSQL 18, with Patroni.
load_patroni() {
  local version=4.1.5 archive python root
  archive=$CACHE/images/patroni-$version.tar
  if [[ ! -f $archive ]]; then
    conda_client >/dev/null || die "assembling Patroni's image takes a conda client; install micromamba"
    say "Assembling an image with Patroni $version"
    python=$CACHE/conda-patroni root=$(mktemp -d)
    conda_create "$python" python=3.12 pip
    "$python/bin/pip" install --quiet --root-user-action ignore "patroni[kubernetes]==$version" psycopg2-binary
    tar -xOf "$(cached_image postgres docker.io/library/postgres:18)" layer.tar | tar -C "$root" -x
    copy_libraries "$root" /none /none "$python/bin/python"
    rm -rf "$python"/{include,share,conda-meta}
    mv "$python" "$root$python"
    pack "$root" localhost/patroni:sandbox "$(image_config ":/usr/lib/postgresql/18/bin:$python/bin" patroni)" "$archive"
  fi
  "${BASH_SOURCE[0]%/*}/../sandbox" load "$archive"
}
