#!/bin/bash
# Builds the native module with a sanitizer, and runs Python on it. The installed module stays as it is.
#
#   tests/sanitizers/run.sh address|thread SCRIPT [ARGUMENTS]
#   tests/sanitizers/run.sh address|thread -m MODULE [ARGUMENTS]
#
# `address` includes UBSan. It needs GCC, CMake and nanobind. NSPEED_ISAS chooses the instruction sets, as "avx2;scalar".
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
case ${1:-} in
  address) runtime=libasan.so ;;
  thread) runtime=libtsan.so ;;
  *) echo "Usage: $0 address|thread SCRIPT [ARGUMENTS]" >&2 && exit 2 ;;
esac
sanitizer=$1 && shift
build=$here/../../build/sanitized-$sanitizer
python=$(python -c 'import sys; print(sys.executable)')
compiler=${CXX:-g++}
isas=${NSPEED_ISAS:-$(grep -qw avx2 /proc/cpuinfo && echo avx2 || echo scalar)}

mkdir -p "$build"
{
  cmake -S "$here" -B "$build" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER="$compiler" -DSANITIZER="$sanitizer" \
    -DNSPEED_ISAS="$isas" -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" &&
    cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
} >"$build/log" 2>&1 || { cat "$build/log" >&2 && exit 1; }

# Python leaks on purpose at exit. An allocation of more than 1 GB is reported, like any other fault.
export ASAN_OPTIONS=detect_leaks=0:max_allocation_size_mb=1024:quarantine_size_mb=32:malloc_context_size=2:abort_on_error=1:${ASAN_OPTIONS:-}
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1:${UBSAN_OPTIONS:-}
export TSAN_OPTIONS=halt_on_error=1:${TSAN_OPTIONS:-}
# Python itself is not built with the sanitizer, whose runtime must come first and must find C++'s exceptions at its start.
LD_PRELOAD="$("$compiler" -print-file-name=$runtime) $("$compiler" -print-file-name=libstdc++.so)" \
  exec "$python" "$here/with_module.py" "$build"/_native*.so "$@"
