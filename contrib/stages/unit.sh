# shellcheck shell=bash disable=SC2154
# Every Rust test and example, optimised with assertions on, and the loom models.
time_limit 1200 2400

use_workspace

left_out=(--skip abi::headers --skip settings_beside_ucx --skip faults/)
if ! require cxx; then
    left_out+=(--skip the_header_agrees)
    skip device-header "$reason"
fi
check_cargo tests cargo test "${workspace[@]}" --no-fail-fast -- "${left_out[@]}"

# It needs UCX's headers. Built with the same options, so that nothing is rebuilt.
if selected ucx-headers; then
    if require openmpi; then
        check_cargo ucx-headers cargo test "${workspace[@]}" --lib -- --ignored abi::headers
    else
        skip ucx-headers "$reason"
    fi
fi

# It puts the same settings to UCX's own ucx_info.
if selected ucx-settings; then
    if require openmpi; then
        check_cargo ucx-settings cargo test "${workspace[@]}" --test command -- --ignored settings_beside_ucx
    else
        skip ucx-settings "$reason"
    fi
fi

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
check_cargo loom env RUSTFLAGS='--cfg loom' \
    cargo test --profile checked --target-dir "$target/loom" --lib -p ucr-ucs -p ucr-shm loom
