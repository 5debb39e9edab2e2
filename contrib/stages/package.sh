# shellcheck shell=bash disable=SC2154
# The release build: its short path's instruction count, and every way to install it, each used
# outside the checkout. The full form adds the README's first commands in a fresh Debian.
time_limit 1200 7200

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

# converges COMMAND...: it runs the halo example, whose ranks must meet through UCR.
converges() {
    "$@" 2>&1 | tee "$work/job"
    grep -q "UCR INFO connected to .* over ${over:-shm}" "$work/job"
    grep -q '^converged' "$work/job"
}

# works PREFIX
works() {
    as_a_stranger "$1/bin/ucr" perf tag --size 8,1m --time 10ms --transport shm,tcp
    converges as_a_stranger env UCX_LOG_LEVEL=info "$1/bin/ucr" run "$MPIRUN" \
        --oversubscribe --mca oob_tcp_if_include lo -n 2 "$outside/halo"
}

unpack_tarball() {
    mkdir -p "$outside/tarball"
    tar -C "$outside/tarball" --strip-components=1 -xf "$packages"/ucr-*.tar.gz
}

tarball() {
    unpack_tarball
    works "$outside/tarball"
    test/docs/links "$outside/tarball/share/doc/ucr"
}

deb() {
    command -v dpkg-deb || { echo "dpkg-deb is not installed" && exit 77; }
    dpkg-deb --extract "$packages"/ucr_*.deb "$outside/root"
    works "$outside/root/usr"
}

# pip_install NAME ARGUMENT...: into a new virtual environment. What is a link elsewhere is none there.
pip_install() {
    local prefix=$outside/$1
    "$DEP_WHEEL_TOOLS/bin/python" -m venv --without-pip "$prefix"
    "$DEP_WHEEL_TOOLS/bin/pip" --python "$prefix/bin/python" install --no-cache-dir "${@:2}"
    works "$prefix"
    echo 'char *ucp_get_version_string(void); int main(void) { return !ucp_get_version_string(); }' |
        cc -x c - -o "$prefix/linked" -L"$prefix/lib/ucr" -Wl,-rpath,"$prefix/lib/ucr" -lucp -lucs
    as_a_stranger "$prefix/linked"
    UCR_TEST_PROGRAMS=$work test/nccl/run --quick "$prefix" shm reloaded | grep ^ok
}

wheel() { pip_install wheel --no-index "$packages"/ucr-*-manylinux_2_28_x86_64.whl; }

# It takes the last commit, as a stranger would.
pip_git() {
    [[ -e .git ]] || { echo "this is not a git checkout" && exit 77; }
    full || export WHEEL_PROFILE=dev
    CARGO_TARGET_DIR=$target/stranger pip_install pip-git "git+file://$root"
}

for name in tarball deb wheel pip-git; do
    selected $name || continue
    parts=(system-openmpi wheel-tools)
    if [[ $name == pip-git ]]; then parts+=(git); else parts+=(verbs target-x86-64); fi
    if ! require "${parts[@]}"; then
        skip $name "$reason"
        continue
    fi
    export MPICC=$DEP_SYSTEM_OPENMPI/bin/mpicc.openmpi MPIRUN=$DEP_SYSTEM_OPENMPI/bin/mpirun.openmpi
    [[ $name == pip-git ]] || build_packages
    prepare halo "$MPICC" -O2 -Wall -Wextra -Werror -o "$outside/halo" bindings/ucx/examples/halo.c -lm
    if [[ $name == pip-git ]]; then check $name pip_git; else limit=180 check $name $name; fi
done

portable() { test/packages/portable x86_64 "$packages"; }

# With RHEL 8's C library and loader in the ranks, and only the system calls of its kernel.
rhel_8() {
    local glibc=$DEP_TARGET_X86_64/x86_64-conda-linux-gnu/sysroot/lib64 over
    local ucr=(env UCX_NET_DEVICES=lo "$work/linux-4.18" "$outside/tarball/bin/ucr")
    unpack_tarball
    cc -O2 -Wall -Wextra -Werror -o "$work/linux-4.18" test/packages/linux-4.18.c
    OMPI_CC=$DEP_TARGET_X86_64/bin/x86_64-conda-linux-gnu-gcc "$DEP_OPENMPI/bin/mpicc" -O2 \
        -o "$work/halo" bindings/ucx/examples/halo.c -lm \
        "-Wl,--dynamic-linker=$glibc/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,$glibc"
    "${ucr[@]}" perf --size 8,1m --time 10ms --transport shm,tcp
    build_stand_in
    LD_LIBRARY_PATH=$(<"$work/stand-in") "${ucr[@]}" perf tag put --size 8,1m --time 10ms --memory cuda
    for over in shm tcp; do
        UCX_TLS=$over,self UCX_LOG_LEVEL=info converges "${ucr[@]}" run "$DEP_OPENMPI/bin/mpirun" \
            --allow-run-as-root --oversubscribe --prtemca if_include lo -n 2 "$work/halo"
    done
}

for name in portable rhel-8; do
    selected $name || continue
    if require openmpi verbs wheel-tools target-x86-64; then
        build_packages
        limit=300 check $name ${name//-/_}
    else
        skip $name "$reason"
    fi
done

# The budget is a little above the count, which depends on the compiler but not on the machine's load.
instructions() {
    local budget=745 rounds=10000
    make -sC test/bench OUT="$work" UCX="$DEP_OPENMPI" "$work/short_path"
    unpack_tarball
    "$outside/tarball/bin/ucr" run "$DEP_VALGRIND" --tool=callgrind \
        --toggle-collect=rounds --callgrind-out-file="$work/counts" "$work/short_path" $rounds
    awk -v rounds=$rounds -v budget=$budget '$1 == "totals:" { each = $2 / rounds }
        END { print each " instructions a message; the budget is " budget
              exit !(each > 100 && each <= budget) }' "$work/counts"
}
if ! selected instructions; then
    :
elif require make openmpi valgrind verbs wheel-tools target-x86-64; then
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
