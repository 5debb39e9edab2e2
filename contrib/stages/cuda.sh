# shellcheck shell=bash disable=SC2154
# GPU memory: the Rust tests, on the stand-in driver and on a real GPU if there is one. Then test/groups and
# test/gpu, on the real GPU or else on the stand-in.
time_limit 900 2400

prepare stand-in build_stand_in
UCR_TEST_STAND_IN=$(<"$work/stand-in")
export UCR_TEST_STAND_IN UCR_TEST_PROGRAMS=$work/programs

use_workspace
# Those that the unit stage leaves out, and the groups in which only some ranks have a GPU.
filter='(not default() | (binary(groups) & test(gpu))) - binary(faults) - test(_on_soft_roce)'
gpu_tests=("${crates[@]}" --ignore-default-filter -E "$filter")
check_nextest tests LD_LIBRARY_PATH="$UCR_TEST_STAND_IN${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" "${gpu_tests[@]}"
if nvidia-smi -L >/dev/null 2>&1; then check_nextest tests-on-gpu "${gpu_tests[@]}"; fi

if [[ $library == ucx ]]; then
    skip mpi "test/gpu holds UCR to promises that UCX does not make"
    return
fi

install_ucr
require cxx || true
if selected groups/nvrtc && require nvrtc; then export NVRTC=$DEP_NVRTC; fi
groups=$(test/groups/run --list)
for name in $groups; do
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
