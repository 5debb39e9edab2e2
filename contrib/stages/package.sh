# shellcheck shell=bash disable=SC2154
# The release build: its short path's instruction count, and every way to install it, each used
# outside the checkout.
time_limit 900 2400

packages=$work/packages
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
chmod 755 "$outside"
prepare build contrib/package "$packages"

# Runs a command as an ordinary user, with nothing of this environment.
as_a_stranger() {
    local drop=()
    if ((EUID == 0)); then drop=(setpriv --reuid=65534 --regid=65534 --clear-groups); fi
    env -i -C / PATH=/usr/bin:/bin HOME=/tmp UCX_NET_DEVICES=lo "${drop[@]}" "$@"
}

# works PREFIX
works() {
    as_a_stranger "$1/bin/ucr" perf tag --size 8,1m --time 10ms --transport shm,tcp
    as_a_stranger env UCX_LOG_LEVEL=info "$1/bin/ucr" run "$DEP_SYSTEM_OPENMPI/bin/mpirun.openmpi" \
        --oversubscribe --mca oob_tcp_if_include lo -n 2 "$outside/halo" 2>&1 | tee "$work/job"
    grep -q 'UCR INFO connected to .* over shm' "$work/job"
    grep -q '^converged' "$work/job"
}

tarball() {
    tar -C "$outside" -xf "$packages"/ucr-*.tar.gz
    works "$outside"/ucr-*/
}

deb() {
    command -v dpkg-deb || { echo "dpkg-deb is not installed" && exit 77; }
    dpkg-deb --extract "$packages"/ucr_*.deb "$outside/root"
    works "$outside/root/usr"
}

if require system-openmpi; then
    prepare halo "$DEP_SYSTEM_OPENMPI/bin/mpicc.openmpi" -O2 -Wall -Wextra -Werror \
        -o "$outside/halo" bindings/ucx/examples/halo.c -lm
    limit=120 check tarball tarball
    limit=120 check deb deb
else
    skip tarball "$reason"
    skip deb "$reason"
fi

# The budget is 5% above the count, which depends on the compiler but not on the machine's load.
instructions() {
    local budget=920 rounds=10000
    [[ $(uname -m) == x86_64 ]] || { echo "the budget is for x86-64" && exit 77; }
    make -sC test/bench OUT="$work" UCX="$DEP_OPENMPI" "$work/short_path"
    tar -C "$work" --strip-components=1 -xf "$packages"/ucr-*.tar.gz
    UCR_SERVICE_THREAD=n UCX_TLS=shm "$work/bin/ucr" run "$DEP_VALGRIND" --tool=callgrind \
        --toggle-collect=rounds --callgrind-out-file="$work/counts" "$work/short_path" $rounds
    awk -v rounds=$rounds -v budget=$budget '$1 == "totals:" { each = $2 / rounds }
        END { print each " instructions a message; the budget is " budget
              exit !(each > 100 && each <= budget) }' "$work/counts"
}
if require openmpi valgrind; then check instructions instructions; else skip instructions "$reason"; fi

# Both take the last commit, as a stranger would.
cargo_install() {
    cargo install --quiet --locked --debug --git "file://$root" --root "$outside/cargo" \
        --target-dir "$target/stranger" ucr
    as_a_stranger "$outside/cargo/bin/ucr" perf tag --size 8 --time 10ms
}

dependent_crate() {
    cargo new --quiet --vcs none "$outside/newcomer"
    # shellcheck disable=SC2016 # a fence, not a command
    sed -n '/^```rust/,/^```$/{/^```/!p}' README.md >"$outside/newcomer/src/main.rs"
    cd "$outside/newcomer" || exit
    cargo add --quiet --git "file://$root" ucr-ucp
    cargo run --quiet --target-dir "$target/stranger" | grep -F 'received [1.0, 2.0, 3.0]'
}

if git rev-parse --quiet --verify HEAD >/dev/null; then
    check cargo-install cargo_install
    check dependent-crate dependent_crate
else
    skip cargo-install "this is not a git checkout"
    skip dependent-crate "this is not a git checkout"
fi
