# shellcheck shell=bash
# Image archives, assembled without a container engine or a registry.

# pack ROOT TAG CONFIG-JSON ARCHIVE: one layer, the same for the same files.
pack() {
  local root=$1 tag=$2 config=$3 archive=$4 stage digest
  stage=$(mktemp -d)
  chmod 755 "$root"
  tar -C "$root" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -cf "$stage/layer.tar" .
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

add_user() {
  echo "$2:x:999:999::$3:/bin/sh" >>"$1/etc/passwd"
  echo "$2:x:999:" >>"$1/etc/group"
  mkdir -p "$1$3"
}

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

stand_in_postgres() {
  local root major=${1##*:} conda=$CACHE/conda-postgres prefix programs modules
  prefix=/usr/lib/postgresql/$major
  conda_create "$conda" "postgresql=$major"
  root=$(new_root)
  add_userland "$root"
  add_user "$root" postgres /var/lib/postgresql
  mkdir -p "$root$prefix"/{bin,lib,share}
  programs=("$conda"/bin/{postgres,initdb,psql,pgbench,createdb,createuser,dropdb,dropuser,vacuumdb} "$conda"/bin/pg_*)
  mapfile -t modules < <(jq -r --arg at "$conda/" '.files[] | select(test("^lib/[^/]+\\.so$")) | $at + .' "$conda"/conda-meta/{postgresql,libpq}-*.json)
  cp "${programs[@]}" "$root$prefix/bin/"
  cp "${modules[@]}" "$root$prefix/lib/"
  cp -r "$conda"/share/{*.sql,*.sample,*.bki,*.txt,extension,timezonesets,tsearch_data,zoneinfo} "$root$prefix/share/"
  copy_libraries "$root" "$conda" "$prefix" "${programs[@]}" "${modules[@]}"
  # The programs look for their files where conda put them.
  mkdir -p "$root${conda%/*}" && ln -s "$prefix" "$root$conda"
  pack "$root" "$1" "$(image_config ":$prefix/bin" postgres)" "$2"
  rm -rf "$conda"
}

stand_in_valkey() {
  local root conda=$CACHE/conda-valkey
  conda_create "$conda" "valkey-server=${1##*:}"
  root=$(new_root)
  add_userland "$root"
  add_user "$root" valkey /data
  cp "$conda"/bin/valkey-{server,cli} "$root/usr/local/bin/"
  copy_libraries "$root" "$conda" /usr/local "$conda"/bin/valkey-{server,cli}
  pack "$root" "$1" "$(image_config "" valkey-server)" "$2"
  rm -rf "$conda"
}

# shellcheck source=scripts/lib/applications.sh
source "${BASH_SOURCE[0]%/*}/applications.sh"

# cached_image KIND TAG: prints the archive's path, making it if its recipe has changed since.
cached_image() {
  local kind=$1 tag=$2 archive recipe
  recipe=$(declare -f "stand_in_$kind" pack {new,busybox}_root copy_libraries add_{userland,user,etcd} image_config | cksum)
  archive=$CACHE/images/$kind-${tag##*:}-${recipe% *}.tar
  if [[ ! -f $archive ]]; then
    mkdir -p "$CACHE/images" && rm -f "$CACHE/images/$kind-${tag##*:}"-*.tar
    if [[ $kind =~ postgres|valkey|airflow ]] && ! conda_client >/dev/null; then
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
