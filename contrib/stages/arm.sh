# shellcheck shell=bash disable=SC2154
# The Arm build, under qemu-user. That keeps this processor's ordering of memory, so it shows no
# missing fence.
time_limit 1200 3600

if ! require verbs wheel-tools target-aarch64; then
    skip all "$reason"
    return
fi
on_arm=(contrib/for-target aarch64)
tested=emulated packed=emulated
if full; then tested=checked packed=release; fi

tests() {
    "${on_arm[@]}" cargo test --profile "$tested" --workspace --features ucr-ucp/tokio,ucr-ucp/ib \
        --no-fail-fast "$@"
}
check unit tests --lib
check protocols tests --test protocols

build_packages() {
    [[ -e $work/packages ]] || prepare build contrib/package --arch aarch64 --profile $packed "$work/packages"
}

perf() {
    tar -C "$work" --strip-components=1 -xf "$work"/packages/ucr-*.tar.gz
    "${on_arm[@]}" "$DEP_TARGET_AARCH64/bin/qemu-execve-aarch64" "$work/bin/ucr" \
        perf --size 8,1m --time 10ms --transport shm,tcp
}

portable() { test/packages/portable aarch64 "$work/packages"; }

for name in portable perf; do
    selected $name || continue
    build_packages
    check $name $name
done
