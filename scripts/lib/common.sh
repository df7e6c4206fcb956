# shellcheck shell=bash
# Settings and helpers that every script shares.

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
CACHE=${SHARDWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardwright}
# Two checkouts that share one would take each other's builds for their own.
TARGET=${CARGO_TARGET_DIR:-$CACHE/target}
# The commit that users run, and where scripts/release unpacks and builds it.
RELEASE=3116617
export ROOT SHARDWRIGHT_CACHE=$CACHE SHARDWRIGHT_RELEASE=$CACHE/release-$RELEASE
# The oldest Kubernetes that the chart admits, which scripts/setup installs if SANDBOX_OLDEST is set.
OLDEST_KUBERNETES=$CACHE/kubernetes-$(grep -oP '^kubeVersion: ">=\K\d+\.\d+' "$ROOT/charts/shardwright/Chart.yaml")
export OLDEST_KUBERNETES PATH=$CACHE/tools/bin:$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Retries a command for two minutes.
await() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for: $*"
    sleep 0.2
  done
}

# Runs the calling script again under sudo, unless it already is root.
become_root() {
  ((EUID == 0)) && return
  command -v sudo >/dev/null || die "this needs root, and sudo is not installed"
  local kept
  mapfile -t kept < <(env | grep -E '^(SANDBOX|SHARDWRIGHT_)')
  exec sudo env "PATH=$PATH" "${kept[@]}" "$0" "$@"
}

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_create DIRECTORY PACKAGE...
conda_create() {
  local prefix=$1
  shift
  rm -rf "$prefix"
  "$(conda_client)" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
}

# program PACKAGE=VERSION: prints the directory of a package from conda-forge, which is installed when first asked for.
program() (
  directory=$CACHE/programs/${1/=/-}
  mkdir -p "$CACHE/programs" && exec 9>"$directory.lock" && flock 9
  if [[ ! -e $directory/.installed ]]; then
    conda_client >/dev/null || die "$1 comes from conda-forge; install micromamba"
    conda_create "$directory" "$1" && touch "$directory/.installed" || exit
  fi
  echo "$directory"
)

# python_for DIRECTORY: prints the directory of a Python with its requirements.txt, which is installed when first asked for.
python_for() (
  requirements=$ROOT/$1/requirements.txt directory=$CACHE/programs/${1##*/}
  uv=$(program uv=0.9)/bin/uv && python=$(program python=3.12)/bin/python || exit
  exec 9>"$directory.lock" && flock 9
  if ! cmp --silent "$requirements" "$directory/.installed"; then
    "$uv" venv --quiet --no-cache --clear --python "$python" "$directory" || exit
    # Airflow leaves most dependencies open, so they are taken as they stood when it was released.
    "$uv" pip install --quiet --python "$directory/bin/python" --exclude-newer 2026-04-24 --link-mode copy \
      --cache-dir "$CACHE/uv" --requirements "$requirements" || exit
    cp "$requirements" "$directory/.installed"
  fi
  echo "$directory"
)

# The architecture as Go, Debian and image manifests spell it.
architecture() { dpkg --print-architecture; }

# Where scripts/cargo puts what it builds with a profile.
built() { echo "$TARGET/$(uname -m)-unknown-linux-gnu/${1/#dev/debug}"; }

# Builds the end-to-end tests and their helpers, and prints the tests' path.
build_tests() {
  "$ROOT/scripts/cargo" build --locked --test e2e --example audit --example gateway --message-format json-render-diagnostics |
    jq -r 'select(.target.name == "e2e").executable'
}
