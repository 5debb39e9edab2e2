# shellcheck shell=bash disable=SC2154
# The Rust tests that run on any host, the doctests and the examples, optimised with assertions on, and
# the loom models.
time_limit 1200 2400

use_workspace

tests='not binary(faults)'
if ! require cxx; then
    tests+=' - test(the_header_agrees)'
    skip device-header "$reason"
fi
check_nextest tests "${crates[@]}" -E "$tests"
check doctests cargo test "${workspace[@]}" --doc

# The tests that are marked `ignore` compare UCR with UCX's and UCC's headers, and with ucx_info.
if ! selected beside-ucx; then
    :
elif require openmpi; then
    check_nextest beside-ucx "${crates[@]}" --run-ignored only
else
    skip beside-ucx "$reason"
fi

# nextest passes a test that skips itself. The driver must not, nor a selection that matches nothing.
# shellcheck disable=SC2034 # the harness reads $only
reports_what_did_not_run() {
    local results=$work/inner.tsv only=. suite=("${crates[@]}" --test conformance --ignore-default-filter)
    check_nextest no-gpu CUDA_VISIBLE_DEVICES= LD_LIBRARY_PATH= "${suite[@]}" -E 'test(=gpu)'
    check_nextest no-match "${suite[@]}" -E 'none()'
    grep -iP '^skip\t.*conformance/gpu\t.*(cuda|gpu)' "$results"
    grep -P '^FAIL\t.*\tevery test was skipped' "$results"
    grep -P '^FAIL\tunit\tno-match\t' "$results"
}
if require nextest python; then check driver reports_what_did_not_run; else skip driver "$reason"; fi

# The stand-in driver lets the examples that need a GPU run too, so none may skip.
run_example() {
    LD_LIBRARY_PATH=$(<"$work/stand-in") "$target/checked/examples/$1" | tee "$work/printed"
    ! grep -q ^skipped "$work/printed"
}
built=false
for example in ucp/examples/*.rs ucg/examples/*.rs; do
    example=$(basename "$example" .rs)
    selected "example/$example" || continue
    $built || prepare examples cargo build "${workspace[@]}" --examples
    $built || prepare stand-in build_stand_in
    built=true
    limit=60 check "example/$example" run_example "$example"
done

if require python-lint; then
    check comparison env PYTHONPATH=contrib "$DEP_PYTHON_LINT/bin/python" -B -m unittest \
        contrib/comparison/tests/test_states.py
else
    skip comparison "$reason"
fi

# A target folder of its own, or the flag would rebuild everything else on each run.
check_nextest loom RUSTFLAGS='--cfg loom' --target-dir "$target/loom" --lib -p ucr-ucs -p ucr-shm loom
