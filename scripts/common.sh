# shellcheck shell=bash
# Sourced by the other scripts. It moves to the top of the repository.

set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.."

# Other versions format and diagnose differently. Before 22, clang-tidy takes four times as long,
# as it checks the system's headers too.
declare -rA clang_versions=([clang-format]=14 [clang-tidy]=22)
readonly venv=.deps/venv test_ucx=$PWD/.deps/test-ucx/libucx/lib

say() { printf '==> %s\n' "$*"; }
warn() { printf 'warning: %s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Prints the comment at the top of the script that was run.
usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "scripts/${0##*/}"; }

# Shows the usage and exits if the first argument asks for it.
offer_help() {
  if [[ ${1-} == -h || ${1-} == --help ]]; then
    usage
    exit 0
  fi
}

refuse_argument() {
  printf "error: '%s' is unexpected\n\n" "$1" >&2
  usage >&2
  exit 2
}

# Prints the path of clang-format or clang-tidy at the pinned version, or fails.
clang_tool() {
  local tool version=${clang_versions[$1]}
  for tool in "$1-$version" "$1" "$venv/bin/$1"; do
    if have "$tool" && [[ $("$tool" --version) == *"version $version."* ]]; then
      command -v "$tool"
      return
    fi
  done
  return 1
}

# Puts the UCX that `scripts/setup test` may have fetched before the system's.
use_test_ucx() {
  if [[ -d $test_ucx ]]; then export LD_LIBRARY_PATH=$test_ucx${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}; fi
}

# How many compilers to run at once: one a core, and no more than have 1.5 GiB each.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local cores kib file limit period
  cores=$(env -u OMP_NUM_THREADS nproc)
  kib=$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)
  # A container sees all of its host's cores and memory, whatever its share.
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    [[ -r $file ]] || continue
    limit=$(<"$file")
    if [[ $limit != max ]] && ((limit / 1024 < kib)); then kib=$((limit / 1024)); fi
  done
  if [[ -r /sys/fs/cgroup/cpu.max ]] && read -r limit period </sys/fs/cgroup/cpu.max; then
    if [[ $limit != max ]] && ((limit / period < cores)); then cores=$((limit / period)); fi
  fi
  local jobs=$((kib / (1536 * 1024)))
  ((jobs < cores)) || jobs=$cores
  echo $((jobs > 0 ? jobs : 1))
}

# usage: configure PRESET [CMAKE_OPTION...]
# It shows CMake's output only if that fails.
configure() {
  local options=("${@:2}") output
  if have ccache; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  if [[ -n ${WERROR-} ]]; then options+=("-DREGROUP_WERROR=$WERROR"); fi
  output=$(cmake --preset "$1" "${options[@]}") || die "CMake failed:"$'\n'"$output"
}
