#!/bin/bash
# Runs the fuzzer under AddressSanitizer and UBSan: tests/fuzz/sanitized.sh [COUNT [FIRST]]
export OPENBLAS_NUM_THREADS=1
exec "$(dirname "$0")/../sanitizers/run.sh" address -m fuzz.run "$@"
