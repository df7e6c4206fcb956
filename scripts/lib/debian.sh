# shellcheck shell=bash
# Programs from Debian's releases: conda-forge has no PgBouncer, no twemproxy, and no recent etcd.

# use_debian deb|deb-src SUITE: makes the directory $stage, and sets $apt to an apt-get that knows only that release.
use_debian() {
  local mirror
  stage=$(mktemp -d)
  apt=(apt-get -qq -o "Dir::Etc::SourceList=$stage/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State=$stage" -o Dir::State::status=/dev/null -o "Dir::Cache=$stage" -o APT::Sandbox::User=root)
  mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Label: Debian' | sed -n 1p)
  [[ -n $mirror ]] || die "this takes packages from Debian $2; on a Debian machine, run apt-get update"
  echo "$1 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >"$stage/sources.list"
  "${apt[@]}" update
}

# unpack_debian SUITE ROOT PACKAGE...: unpacks a release's packages with that release's libraries.
unpack_debian() {
  local stage apt package
  use_debian deb "$1" || return
  "${apt[@]}" install -y --no-install-recommends --download-only "${@:3}" >/dev/null || return
  for package in "$stage"/archives/{"${3%%-*}",lib,zlib,openssl-provider}*.deb; do
    [[ -e $package ]] || continue
    dpkg-deb --fsys-tarfile "$package" | tar -C "$2" -x --keep-directory-symlink --exclude '*perl*' --exclude ./usr/share
  done
  rm -rf "$stage"
}

# debian_program PACKAGE=VERSION: prints the directory that has it in bin, where it is installed when first asked for.
debian_program() (
  case $1 in
    pgbouncer=1.18) suite=bookworm packages=(pgbouncer) ;;
    pgbouncer=1.24) suite=trixie packages=(pgbouncer) ;;
    nutcracker=0.5) suite=bookworm packages=(nutcracker) ;;
    pgbackrest=2.55) suite=trixie packages=(pgbackrest) ;;
    etcd=3.5) suite=trixie packages=(etcd-server etcd-client) ;;
    *) die "no Debian release is known to have $1" ;;
  esac
  directory=$CACHE/programs/${1/=/-}
  mkdir -p "$directory"/{bin,root/usr/lib} && exec 9>"$directory.lock" && flock 9
  if [[ ! -e $directory/.installed ]]; then
    ln -sfn usr/lib "$directory/root/lib"
    unpack_debian "$suite" "$directory/root" "${packages[@]}" || exit
    libraries=$(echo "$directory"/root/usr/lib/*-linux-gnu)
    for program in "$directory"/root/usr/*bin/"${1%=*}"*; do
      printf '#!/bin/sh\nexec "%s"/ld-linux*.so.? --library-path "%s" "%s" "$@"\n' \
        "$libraries" "$libraries" "$program" | install /dev/stdin "$directory/bin/${program##*/}"
    done
    touch "$directory/.installed"
  fi
  echo "$directory"
)
