#!/bin/sh
# Runs tests that reach every kernel under compute-sanitizer. Needs a GPU and the CUDA toolkit.
set -eu
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # so that each tensor has bounds of its own
# API errors are left out because cuda-bindings makes some as it probes the driver for newer functions.
for tool in ${*:-memcheck racecheck}; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
        --kernel-name 'regex=solve_by_|advance_lists|relist_from_|screen_columns|finish_distances|transpose' \
        "${PYTHON:-python}" -m pytest -q -m cuda tests/assignment/test_solve.py tests/assignment/test_implicit.py \
        -k 'uniform or clouds-apart or padding or neighbours or misaligned or transposed or cost_limit_leaves or float16 or screening_slots'
done
