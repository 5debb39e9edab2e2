# shellcheck shell=bash disable=SC2154
# GPU memory: the Rust tests on the stand-in driver, then test/groups and test/gpu, on a real GPU if there
# is one.
time_limit 900 2400

prepare stand-in build_stand_in
UCR_TEST_STAND_IN=$(<"$work/stand-in")
export UCR_TEST_STAND_IN UCR_TEST_PROGRAMS=$work/programs

use_workspace
check_cargo rust env LD_LIBRARY_PATH="$UCR_TEST_STAND_IN${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
    cargo test "${workspace[@]}" --no-fail-fast \
    --test gpu --test gpu_ordered --test api_gpu --test conformance --test protocols --test groups gpu

if [[ $library == ucx ]]; then
    skip mpi "test/gpu holds UCR to promises that UCX does not make"
    return
fi

install_ucr
require cxx || true
if selected groups/nvrtc && require nvrtc; then export NVRTC=$DEP_NVRTC; fi
for name in $(test/groups/run --list); do
    check "groups/$name" test/groups/run "$prefix" "$name"
done

if require system-openmpi; then
    export MPICC=$DEP_SYSTEM_OPENMPI/bin/mpicc.openmpi MPIRUN=$DEP_SYSTEM_OPENMPI/bin/mpirun.openmpi
else
    skip mpi "$reason"
    return
fi

list_checks() { test/gpu/run --list "$prefix" >"$work/checks"; }
prepare list list_checks
mapfile -t names <"$work/checks"
# The harness names a skipped check itself, and wants only the reason.
run_check() { test/gpu/run "$prefix" "^$1\$" | sed "s|^skip $1: ||"; }
for name in "${names[@]}"; do
    check "$name" run_check "$name"
done
