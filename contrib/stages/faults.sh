# shellcheck shell=bash disable=SC2154
# Faults, floods, strangers and containers, with the soak; valgrind and ThreadSanitizer. The full form
# adds 100,000 seeds of the simulation and ten minutes of each fuzz target.
time_limit 900 12000

use_workspace
prepare build cargo test "${workspace[@]}" --no-run

# Without it, the cases that need a second host are skipped.
require iproute2 || true
# What the cases measure goes to the log.
faults=("${crates[@]}" --test faults --success-output immediate)
check_nextest cases "${faults[@]}"

if selected gpu; then
    prepare stand-in build_stand_in
    check_nextest gpu LD_LIBRARY_PATH="$(<"$work/stand-in")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
        "${faults[@]}" --ignore-default-filter -E 'not default()'
fi

# under_valgrind FILTER OPTION...: those tests of the safe interface.
under_valgrind() {
    local runner="$DEP_VALGRIND --quiet --error-exitcode=1 --fair-sched=yes ${*:2}"
    check_nextest "valgrind/$1" "${crates[@]}" --config "target.'cfg(all())'.runner='$runner'" --test api "$1"
}

if ! selected valgrind/dropping && ! selected valgrind/forgetting; then
    :
elif require valgrind; then
    under_valgrind dropping --leak-check=full --errors-for-leak-kinds=definite,indirect --show-possibly-lost=no
    under_valgrind forgetting --leak-check=no
else
    skip valgrind "$reason"
fi

# The C interface's cases, built as a user would build a program, on the library as it is installed.
under_thread_sanitizer() {
    local compiler="${CC:-cc} -fsanitize=thread"
    if ! $compiler -x c - -o "$work/probe" <<<'int main(void) { return 0; }' ||
        ! setarch -R "$work/probe"; then
        echo "the C compiler has no ThreadSanitizer that runs here" && exit 77
    fi
    CC=$compiler setarch -R bindings/ucx/tests/run "$prefix" "$DEP_OPENMPI" "$1"
}

for transport in shm tcp; do
    selected thread-sanitizer/$transport || continue
    if require openmpi; then
        install_ucr
        check thread-sanitizer/$transport under_thread_sanitizer $transport
    else
        skip thread-sanitizer/$transport "$reason"
    fi
done

full || return 0

check_nextest simulation UCR_TEST_SEED=0..100000 "${crates[@]}" --test simulation

# The sanitizers' flags are unstable. A peer may announce more bytes than can be had, which is no fault.
fuzz() {
    RUSTC_BOOTSTRAP=1 ASAN_OPTIONS=allocator_may_return_null=1 "$DEP_CARGO_FUZZ" run \
        --fuzz-dir test/fuzz --target-dir "$target/fuzz" --codegen-units 16 "$1" -- \
        -max_total_time=600 -max_len=1024 -len_control=0 -timeout=45 -malloc_limit_mb=2000000000
}

for name in test/fuzz/fuzz_targets/*.rs; do
    name=$(basename "$name" .rs)
    selected "fuzz/$name" || continue
    if require cargo-fuzz; then check "fuzz/$name" fuzz "$name"; else skip "fuzz/$name" "$reason"; fi
done
