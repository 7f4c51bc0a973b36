#!/usr/bin/env bash
# Checks the kernels that this machine cannot run: NEON and i8mm under emulation, and AMX against a model of its instructions.
# It needs CMake and Debian's g++-aarch64-linux-gnu and qemu-user. The optional argument is a build folder to keep.
set -euo pipefail

build=${1:-$(mktemp -d)}
(($#)) || trap 'rm -rf "$build"' EXIT
cmake -S "$(dirname "$0")" -B "$build" -DCMAKE_BUILD_TYPE=Release -DNSPEED_WERROR=ON -DCMAKE_EXE_LINKER_FLAGS=-static \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ >/dev/null
cmake --build "$build" --parallel "$(nproc)" >/dev/null

qemu-aarch64 -cpu neoverse-n1 "$build/check_kernels" neon amx_model
qemu-aarch64 -cpu max "$build/check_kernels" neon_i8mm
# A core must get only the kernels whose instructions it has.
[[ $(qemu-aarch64 -cpu neoverse-n1 "$build/check_kernels") == "This CPU runs: neon scalar" ]]
[[ $(qemu-aarch64 -cpu cortex-a72 "$build/check_kernels") == "This CPU runs: scalar" ]]
