# shellcheck shell=bash disable=SC2154
# The snippets of the README and the manual, taken from the pages themselves. A comment above one
# holds it back: <!-- skip: REASON --> always, and <!-- full: REASON --> in the quick form.
time_limit 900 3600

snippets=$work/snippets
prepare extract test/docs/snippets "$snippets"
check links test/docs/links .
install_ucr
prepare stand-in build_stand_in

# Each gets a home of its own, in which UCR is installed unless the snippet does that.
run_shell() {
    export XDG_CACHE_HOME=${cache%/*} CARGO_HOME=${CARGO_HOME:-~/.cargo}
    export RUSTUP_HOME=${RUSTUP_HOME:-~/.rustup} HOME=$1.home
    export PATH=$HOME:$HOME/ucr/bin:$PATH UCX_PREFIX=${DEP_OPENMPI-} UCX_NET_DEVICES=lo
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo
    export MPICC=${DEP_SYSTEM_OPENMPI-}/bin/mpicc.openmpi MPIRUN=${DEP_SYSTEM_OPENMPI-}/bin/mpirun.openmpi
    mkdir "$HOME"
    grep -q 'contrib/install' "$1" || ln -s "$prefix" ~/ucr
    if grep -q 'cargo nextest' "$1"; then ln -s "$DEP_NEXTEST" ~/cargo-nextest; fi
    if grep -q cuda "$1"; then LD_LIBRARY_PATH=$(<"$work/stand-in") && export LD_LIBRARY_PATH; fi
    if grep -q mpirun "$1"; then
        ln -s "$DEP_SYSTEM_OPENMPI/bin/mpirun.openmpi" ~/mpirun
        "$DEP_SYSTEM_OPENMPI/bin/mpicc.openmpi" -O2 -o ~/program bindings/ucx/examples/halo.c -lm
    fi
    # The other host is this one, whose listener may take a moment to start.
    # shellcheck disable=SC2016 # for the snippet's shell
    bash -exo pipefail -c "$(sed 's|\./program|~/program|; s|--listen |&127.0.0.1 \&|
        s|^\(.*--connect\) HOST|until \1 127.0.0.1; do kill -0 $!; sleep 1; done|' "$1")"
}

# run_c SNIPPET PROGRAM COMPILER...: the page's program, which must include the snippet. Without their
# <<<…>>>, kernels are plain calls.
run_c() {
    grep -F "#include \"${1##*/}\"" "$2"
    if [[ ! -e $work/${2##*/}.passed ]]; then
        sed -i 's/<<<.*>>>//' "$snippets"/*.c*
        cc -c -o "$work/driver.o" test/gpu/driver_calls.c
        "${@:3}" -Wall -Werror -Wno-unknown-pragmas -I"$snippets" -I"$prefix/include" "$2" \
            ${DEP_OPENMPI:+-isystem "$DEP_OPENMPI/include"} \
            -o "$work/program" "$work/driver.o" -L"$prefix/lib/ucr" -lucp -ldl
        LD_LIBRARY_PATH=$(<"$work/stand-in"):$prefix/lib/ucr UCX_NET_DEVICES=lo "$work/program"
        touch "$work/${2##*/}.passed"
    fi
}

# run_python SNIPPET PART: with the shell snippet of the same number, which gives the program its name.
run_python() {
    local start=${1%.python}.sh environment=DEP_${2^^} isolated=$root/test/loading/isolated
    mkdir "$1.home"
    cd "$1.home" || return
    cp "$1" "$(grep -oE '\w+\.py' "$start")"
    "$isolated" PATH="$prefix/bin:${!environment}/bin:$PATH" UCX_LOG_LEVEL=info UCX_LOG_FILE=log \
        bash -ex "$start"
    grep -E 'UCR.* shm' log
}

for snippet in "$snippets"/*; do
    name=${snippet##*/} mark='' parts=()
    page=${name%-*}
    if [[ $name == *.mark || $name == *.text ]] || ! selected "$name"; then continue; fi
    if [[ -e $snippet.mark ]]; then mark=$(<"$snippet.mark"); fi
    case $name in
    *.python)
        parts=(dask iproute2)
        if grep -q nixl "$snippet"; then parts[0]=wheels; fi
        command=(run_python "$snippet" "${parts[0]}")
        ;;
    *.sh)
        if [[ -e ${snippet%.sh}.python ]]; then continue; fi
        command=(run_shell "$snippet")
        if grep -qE 'mpirun|nccl/run' "$snippet"; then parts+=(system-openmpi); fi
        if grep -q contrib/compare "$snippet"; then parts+=(openmpi make python-lint); fi
        if grep -q 'cargo nextest' "$snippet"; then parts+=(nextest verbs); fi
        if grep -q UCX_PREFIX "$snippet"; then parts+=(openmpi pkg-config); fi
        ;;
    *.c) command=(run_c "$snippet" "test/docs/$page.c" cc) parts=(openmpi) ;;
    *.c++) command=(run_c "$snippet" "test/docs/$page.cpp" c++ -std=c++17) parts=(cxx) ;;
    # The package stage builds a crate with it.
    infiniband-1.toml) continue ;;
    *)
        # The unit stage runs the pages that are doctests, and the package stage what needs a GPU.
        if [[ $name =~ \.rust(,no_run)?$ ]] && grep -q "include_str!(.*/$page.md" uc[pg]/src/lib.rs; then
            continue
        fi
        command=(sh -c 'echo no test runs this block; false')
        ;;
    esac
    if [[ $mark == skip:* ]]; then
        skip "$name" "${mark#*: }"
    elif [[ $mark == full:* ]] && ! full; then
        continue
    elif (($(nproc) < 2)) && grep -q contrib/compare "$snippet"; then
        skip "$name" "the benchmark needs two cores"
    elif ((${#parts[@]})) && ! require "${parts[@]}"; then
        skip "$name" "$reason"
    else
        check "$name" "${command[@]}"
    fi
done
