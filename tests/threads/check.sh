#!/bin/bash
# Runs the pool, the ops and the scheduler under ThreadSanitizer: tests/threads/check.sh [MODELS]
export OPENBLAS_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false
exec "$(dirname "$0")/../sanitizers/run.sh" thread -m threads.stress "$@"
