# shellcheck shell=bash disable=SC2154
# The Arm build, under qemu-user. That keeps this processor's ordering of memory, so it shows no
# missing fence.
time_limit 1200 3600

if ! require verbs wheel-tools target-aarch64; then
    skip all "$reason"
    return
fi
tested=emulated packed=emulated
if full; then tested=checked packed=release; fi

left_out=()
full || left_out=(--skip a_thousand_ranks --skip every_collective_type_and_algorithm)

# needs CALL TEST...: the tests rely on a call that qemu-user does not pass on.
needs() {
    local name
    for name in "${@:2}"; do left_out+=(--skip "$name"); done
    skip "$1" "qemu-user does not pass it on, which $(($# - 1)) tests need"
}
needs MADV_REMOVE channel::tests::{bulk_bytes_go_back,floods_to_many_peers,pages_are_given_back}
needs process_vm_readv cross_memory::tests::{a_withdrawn_buffer,an_unreadable_buffer} \
    {each_size_takes_the_protocol_in_its_table,a_forced_protocol_runs_or_says_why_not}::shm_cma::rendezvous

run_tests() { test_on_arm "$tested" --no-fail-fast "$@" -- "${left_out[@]}"; }

# In a program with threads, qemu-user now and then refuses a valid buffer with EFAULT.
tests() {
    if run_tests "$@" 2>&1 | tee "$work/output"; then return; fi
    grep -qE 'a part is not mapped|Bad address' "$work/output"
    echo "NOTE a system call failed with EFAULT under qemu-user, so the tests ran again"
    run_tests "$@"
}
check unit tests --lib
check protocols tests --test protocols

build_packages() {
    [[ -e $work/packages ]] || prepare build contrib/package --arch aarch64 --profile $packed "$work/packages"
}

perf() {
    tar -C "$work" --strip-components=1 -xf "$work"/packages/ucr-*.tar.gz
    contrib/for-target aarch64 "$DEP_TARGET_AARCH64/bin/qemu-execve-aarch64" "$work/bin/ucr" \
        perf --size 8,1m --time 10ms --transport shm,tcp
}

portable() { test/packages/portable aarch64 "$work/packages"; }

for name in portable perf; do
    selected $name || continue
    build_packages
    check $name $name
done
