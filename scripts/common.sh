# shellcheck shell=bash
# Set-up that the scripts share. Environments and the compiler cache live outside the checkout, in
# $KVPRESS_CACHE (~/.cache/kvpress by default), where installed programs and other clones find them too.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${KVPRESS_BUILD_DIR:-$root/build}
cache=${KVPRESS_CACHE:-${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/kvpress}
jobs=${KVPRESS_JOBS:-$(nproc)}

say() { echo "kvpress: $*" >&2; }
die() {
  say "$@"
  exit 1
}

# Prints the folder of the conda environment that the text $1 describes, creating it if need be.
environment_for() {
  local prefix manager
  prefix=$cache/env-$(sha256sum <<<"$1" | cut -c1-12)
  mkdir -p "$cache"
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit
    manager=$(command -v micromamba || command -v mamba || command -v conda) ||
      die "this needs micromamba, mamba or conda; see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    say "installing dependencies into $prefix"
    rm -rf "$prefix"
    echo "$1" >"$prefix.yml"
    "$manager" env create --yes --prefix "$prefix" --file "$prefix.yml" >"$prefix.log" 2>&1 </dev/null ||
      die "could not create $prefix: $(tail -n 20 "$prefix.log")"
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" || return
  echo "$prefix"
}

# KVPRESS_LIBTORCH=cpu or cuda overrides the choice.
wants_cuda() {
  [[ -n ${KVPRESS_LIBTORCH:-} ]] && { [[ $KVPRESS_LIBTORCH == cuda ]]; return; }
  nvidia-smi -L 2>/dev/null | grep -q '^GPU' || return
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] && return
  say "there is a GPU but no CUDA Toolkit, which building against a CUDA LibTorch needs; using the CPU"
  return 1
}

# Sets $env. KVPRESS_ENV names an environment of your own.
find_environment() {
  local description
  description=$(<"$root/environment.yml")
  if [[ -z ${KVPRESS_ENV:-} ]] && wants_cuda; then
    description=$(sed -E 's/libtorch=.*/libtorch=2.10.0=cuda*_mkl*/; s/^(  - [a-z0-9_]+)=[0-9.]+$/\1/' <<<"$description")
  fi
  env=${KVPRESS_ENV:-$(environment_for "$description")} || exit
  export PATH=$PATH:$env/bin
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache}
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# Prints the folder of the libraries that a wheel carries. KVPRESS_WHEEL_ENV names one of your own.
wheel_environment() { echo "${KVPRESS_WHEEL_ENV:-$(environment_for "$(<"$root/python/packaging/environment.yml")")}"; }

# Takes further CMake options. Output shows only if it fails.
configure() {
  local log fresh=()
  command -v "${CXX:-c++}" >/dev/null || die "this needs a C++20 compiler: GCC 12 or later"
  grep -qsF "CMAKE_PREFIX_PATH:PATH=$env" "$build/CMakeCache.txt" || fresh=(--fresh)
  [[ ${#fresh[@]} == 0 && $# == 0 && -e $build/build.ninja ]] && return
  log=$("$env/bin/cmake" "${fresh[@]}" -S "$root" -B "$build" -G Ninja -DCMAKE_PREFIX_PATH:PATH="$env" \
    -DCMAKE_MAKE_PROGRAM="$env/bin/ninja" -DCMAKE_CXX_COMPILER_LAUNCHER="$env/bin/ccache" "$@" 2>&1) ||
    die "CMake failed: $log"
}

# Builds the given targets, with progress the first time. Several ranks may call it at once.
build_targets() {
  local quiet=()
  [[ -x $build/bin/kvpress ]] && quiet=(--quiet)
  (
    flock 9
    "$env/bin/ninja" -C "$build" "${quiet[@]}" -j "$jobs" "$@" >&2 </dev/null
  ) 9>"$build/.lock"
}
