#!/bin/sh
# Runs tests that reach every kernel under compute-sanitizer. Needs a GPU and the CUDA toolkit.
set -eu

# The registry's kernels, and then Triton's
KERNELS=$("${PYTHON:-python}" -c 'from unmat._runtime.registry import kernels
print("|".join({kernel.name for kernel in kernels()}))')'|screen_columns|reduce_lines|weigh_lines|draw_columns'

# API errors are left out because cuda-bindings makes some as it probes the driver for newer functions.
sanitize() {
    tests=$1
    shift
    # Without the cache each tensor has bounds of its own, which only memcheck looks at.
    env $([ "$tool" = memcheck ] && echo PYTORCH_NO_CUDA_MEMORY_CACHING=1) \
        compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --target-processes all \
        --kernel-name "regex=$KERNELS" "${PYTHON:-python}" -m pytest -q -m cuda -k "$tests" "$@"
}

assignment() {
    sanitize 'uniform or clouds-apart or padding or neighbours or misaligned or transposed or cost_limit_leaves or float16 or screening_slots or rounded and ties' \
        tests/assignment/test_solve.py tests/assignment/test_implicit.py
    sanitize 'screen and colours or held and line' tests/assignment/test_generation.py
}

flow() {
    sanitize 'every_kind_of_cost and (copies or mostly) or long_as_the_tree or two_pivots' tests/flow
    sanitize 'every_kind_of_graph and ties' tests/assignment/test_sparse.py
}

transport() {
    sanitize 'misaligned or every_width or outlier or far_larger or (scalings and 0.0002) or ragged or pipeline or masked_tokens or one_far_problem or exactly_zero' \
        tests/transport
    sanitize 'come_back or clusters_of or taken_back or all_loops or own_epsilon or own_terms or no_token_wants or no_more_iterations' tests/transport
}

sparse() {
    sanitize 'not reference and (any_width or wide_rows or hot_keys or one_by_one or misaligned or test_room or scaling or whole_batch)' \
        tests/sparse/test_add.py tests/sparse/test_growth.py tests/sparse/test_methods.py
}

attention() {
    sanitize 'not reference and (survey and every_codec or equal_keys or padding or misaligned or head_size and 80 or past_the or survey and extend_the)' \
        tests/attention/test_select.py tests/attention/test_attend.py tests/attention/test_hub.py
    sanitize 'not reference and (near_elsewhere or over_the_decoded or listed_tokens or one_copy or offloaded_codes)' \
        tests/attention/test_coded_tokens.py tests/attention/test_offloaded_tokens.py
}

sketch() {
    # Racecheck does not see that an mbarrier orders the stores between the blocks of a cluster.
    layers=$([ "$tool" = racecheck ] && echo 'launch_shape and 1-blocks' || echo launch_shape)
    sanitize "not reference and (any_part or long_sketches or several_levels or many_ or every_length or $layers)" \
        tests/sketch/test_kernels.py tests/sketch/test_hadamard.py tests/nn/test_fused.py
}

lattice() {
    # Racecheck aborts in cuBLAS's own kernel for a bfloat16 product of 100 or 110 rows by 64 columns.
    sanitize "$([ "$tool" = racecheck ] && echo 'not (ampere-100 or ampere-three-110-dtype0) and ')"'not reference and (every_rate or every_type or on_hopper or each_vector_meets or under_their_weights or is_swiglu or share_an_input or test_one_row or share_a_vector or misaligned or same_codes or sharing_out or the_papers or of_a_search or inner_products or (no_bound_rules or split_search) and plain or several_pieces or allowed_part or far_from_the_origin or ends_of_their)' \
        tests/lattice
}

contract() {
    sanitize 'any_layout or empty_input' tests/contract
}

distributed() {
    sanitize 'nccl and (each_iteration and plain or stop_each)' tests/distributed/test_sinkhorn_kernels.py
}

for tool in ${*:-memcheck racecheck}; do
    for family in ${FAMILIES:-assignment flow transport sparse attention sketch lattice contract distributed}; do "$family"; done
done
