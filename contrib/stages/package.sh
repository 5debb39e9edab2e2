# shellcheck shell=bash disable=SC2154
# The release build: its short path's instruction count, and every way to install it, each used
# outside the checkout. The full form adds the README's first commands in a fresh Debian.
time_limit 900 7200

packages=$work/packages
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
chmod 755 "$outside"
prepare snippets test/docs/snippets "$work/snippets"

# Runs a command as an ordinary user, with nothing of this environment.
as_a_stranger() {
    local drop=()
    if ((EUID == 0)); then drop=(setpriv --reuid=65534 --regid=65534 --clear-groups); fi
    env -i -C / PATH=/usr/bin:/bin HOME=/tmp UCX_NET_DEVICES=lo "${drop[@]}" "$@"
}

# On a machine that has none of them, an ordinary user is told which packages to install.
names_the_packages() {
    local packages='g++ libclang-dev libibverbs-dev librdmacm-dev make pkg-config python3-venv shellcheck'
    mkdir -m 777 "$outside/bare"
    ln -s /usr/bin/{apt-get,bash,dirname,flock,mkdir,mktemp,realpath,rm,sort,xargs,echo} "$outside/bare"
    cp configure-env "$outside/bare"
    as_a_stranger env PATH="$outside/bare" XDG_CACHE_HOME="$outside/bare" configure-env \
        make cxx shell-lint python-lint nvrtc verbs openmpi 2>&1 | tee "$work/advice"
    tail -n 1 "$work/advice" | grep -F "sudo apt-get install $packages"
    grep -F 'no openmpi: put micromamba on the PATH' "$work/advice"
    grep '^export DEP_VERBS_MISSING=' "$work/advice"
}
check without-root names_the_packages

fresh_debian() {
    local inside=(contrib/in-fresh-debian "$work/debian")
    ((EUID == 0)) || { echo "making a Debian root takes root" && exit 77; }
    "${inside[@]}" setpriv --reuid=65534 --regid=65534 --clear-groups env HOME=/tmp ./configure-env 2>&1 |
        grep 'run this, then try again: sudo apt-get install .*make.*valgrind'
    "${inside[@]}" bash -exc "$(<"$work/snippets/README-1.sh")"
    rm -rf "$work/debian"
}
if ! full || ! selected fresh-debian; then
    :
elif [[ ! -e .git ]]; then
    skip fresh-debian "this is not a git checkout"
elif require debootstrap; then
    check fresh-debian fresh_debian
else
    skip fresh-debian "$reason"
fi

build_packages() { [[ -e $packages ]] || prepare build contrib/package "$packages"; }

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
    test/docs/links "$outside"/ucr-*/share/doc/ucr
}

deb() {
    command -v dpkg-deb || { echo "dpkg-deb is not installed" && exit 77; }
    dpkg-deb --extract "$packages"/ucr_*.deb "$outside/root"
    works "$outside/root/usr"
}

if ! selected tarball && ! selected deb; then
    :
elif require system-openmpi; then
    build_packages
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
    local budget=745 rounds=10000
    [[ $(uname -m) == x86_64 ]] || { echo "the budget is for x86-64" && exit 77; }
    make -sC test/bench OUT="$work" UCX="$DEP_OPENMPI" "$work/short_path"
    tar -C "$work" --strip-components=1 -xf "$packages"/ucr-*.tar.gz
    "$work/bin/ucr" run "$DEP_VALGRIND" --tool=callgrind \
        --toggle-collect=rounds --callgrind-out-file="$work/counts" "$work/short_path" $rounds
    awk -v rounds=$rounds -v budget=$budget '$1 == "totals:" { each = $2 / rounds }
        END { print each " instructions a message; the budget is " budget
              exit !(each > 100 && each <= budget) }' "$work/counts"
}
if ! selected instructions; then
    :
elif require make openmpi valgrind; then
    build_packages
    check instructions instructions
else
    skip instructions "$reason"
fi

# Both take the last commit, as a stranger would.
cargo_install() {
    # It would take the crates of an earlier commit for this one's.
    rm -rf "$target"/stranger/debug/.fingerprint/ucr-*
    cargo install --quiet --locked --debug --git "file://$root" --root "$outside/cargo" \
        --target-dir "$target/stranger" ucr
    as_a_stranger "$outside/cargo/bin/ucr" perf tag --size 8 --time 10ms
}

# That build has no verbs, which it must say on a host that has an adapter.
without_verbs() {
    local adapter='mount -t tmpfs tmpfs /sys/class && mkdir -p /sys/class/infiniband/mlx5_0'
    unshare --map-root-user --mount sh -c "$adapter" || { echo "cannot make a mount namespace" && exit 77; }
    [[ -e $outside/cargo/bin/ucr ]] || cargo_install
    UCX_NET_DEVICES=lo unshare --map-root-user --mount sh -c "$adapter && $outside/cargo/bin/ucr info" |
        grep 'rc_verbs .* built without .* run .*configure-env verbs'
}

# The README's example, and the manual's that doctests cannot run because they need a GPU.
dependent_crate() {
    local snippet
    cargo new --quiet --vcs none "$outside/newcomer"
    build_stand_in
    cp "$work/snippets/README-1.rust" "$outside/newcomer/src/main.rs"
    cd "$outside/newcomer" || exit
    cargo add --quiet --git "file://$root" ucr-ucp
    cargo run --quiet --target-dir "$target/stranger" | grep -F 'received [1.0, 2.0, 3.0]'
    for snippet in "$work"/snippets/*.rust,no_run; do
        sed 's/^# //' "$snippet" >src/main.rs
        LD_LIBRARY_PATH=$(<"$work/stand-in") cargo run --quiet --target-dir "$target/stranger"
    done
}

# The manual's patch lets another workspace build the verbs transport.
dependent_with_verbs() {
    [[ -n ${DEP_VERBS-} ]] || { echo "$reason" && exit 77; }
    cargo new --quiet --vcs none "$outside/patched"
    cd "$outside/patched" || exit
    cargo add --quiet --git "file://$root" ucr-ucp --features ib
    sed "s|UCR|$root|" "$work/snippets/infiniband-1.toml" >>Cargo.toml
    cargo check --quiet --target-dir "$target/stranger"
}

if selected dependent-with-verbs; then require verbs || true; fi
for name in cargo-install without-verbs dependent-crate dependent-with-verbs; do
    if [[ -e .git ]]; then check $name ${name//-/_}; else skip $name "this is not a git checkout"; fi
done
