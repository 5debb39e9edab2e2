# shellcheck shell=bash disable=SC2154
# Unmodified MPI programs and UCX's own tools, over shared memory and over TCP. Checks are named
# CONSUMER/TRANSPORT/WHAT; test/mpi/exclusions.txt lists what is left out, and why.
time_limit 1800 10800

# shellcheck source=test/mpi/stage.sh
source test/mpi/stage.sh || return 0
on=ucx
if [[ $library == ucr ]]; then
    install_ucr
    on=$prefix
fi

# exclusions NAME: what exclusions.txt leaves out of this check, one a line.
exclusions() {
    awk -v name="$library/$1" '/^[^#]/ && name ~ "^(" $1 ")$" { print $2 }' $tests/exclusions.txt
}

# job NAME COMMAND...: a check with a limit of its own, unless it is excluded as a whole.
job() {
    selected "$1" || return 0
    grep -qxF '*' <(exclusions "$1") || limit=${limit:-60} check "$@"
}

# launch TRANSPORT WHAT RANKS COMMAND...: a job under the current MPI.
launch() {
    job "$mpi/$1/$2" $tests/on-library "$on" "$1" "${launcher[@]}" -n "$3" "${@:4}"
}

failing() {
    if "$@"; then ! echo "it succeeded, and should have failed"; fi
}

stderr_only() { { "$@" >/dev/null; } 2>&1; }

# Shows that the guards against a silent fallback can fail.
no_fallback() {
    local run=("$tests/on-library" "$on" shm) program=("${launcher[@]}" -n 2 "$programs/datatypes")
    job "$mpi/unusable-library-is-an-error" \
        saying 1 nonsense failing "${run[@]}" env UCX_TLS=nonsense "${program[@]}"
    [[ $library == ucr ]] || return 0
    job "$mpi/real-ucx-is-noticed" saying 1 "UCX's own" failing "${run[@]}" \
        "${launcher[@]}" -n 2 env -u LD_PRELOAD -u LD_LIBRARY_PATH "$programs/datatypes"
    job "$mpi/ranks-report-ucr" \
        saying 2 'running on UCR' stderr_only "${run[@]}" env UCX_LOG_LEVEL=info "${program[@]}"
}

# Open MPI 4.1 has shared windows only in `sm`.
shared_windows() {
    if [[ $mpi == system-openmpi ]]; then local -x OMPI_MCA_osc=ucx,sm; fi
    launch "$1" windows/shared 4 "$programs/windows" shared
}

# The agent that a parameter file puts in front of each rank still runs.
keeps_the_agent() {
    mkdir -p "$work/home"/.{openmpi,prte}
    echo 'orte_fork_agent = env AGENT=ran' >"$work/home/.openmpi/mca-params.conf"
    echo 'odls_base_exec_agent = env AGENT=ran' >"$work/home/.prte/mca-params.conf"
    HOME=$work/home saying 1 '^ran$' \
        "$tests/on-library" "$on" defaults "${launcher[@]}" -n 1 printenv AGENT
}

# Only MPICH keeps a host's traffic to itself, and only by default.
explains_local_traffic() {
    local transport expected=0
    for transport in shm defaults; do
        if [[ $mpi/$transport == mpich/defaults ]]; then expected=2; fi
        UCX_LOG_LEVEL=info saying 2 'running on UCR' \
            "$tests/on-library" "$on" $transport "${launcher[@]}" -n 2 "$programs/datatypes"
        [[ $(grep -c 'INFO MPICH keeps the traffic' "$work/output") == "$expected" ]]
    done
}

# With nothing set that a user would not have.
with_defaults() {
    local name
    for name in node-ranks dynamic-window; do
        launch defaults $name 3 "$programs/unchanged" ${name//-/_}
    done
    for name in create allocate dynamic shared; do
        launch defaults windows/$name 2 "$programs/windows" $name
    done
    [[ $library == ucr ]] || return 0
    job "$mpi/defaults/local-traffic" explains_local_traffic
    [[ $mpi == mpich ]] || job "$mpi/defaults/site-agent" keeps_the_agent
}

# at_most 'FIGURE=LIMIT...' COMMAND...: the command prints each of those figures, and none is above its limit.
at_most() {
    local bound
    "${@:2}" | tee "$work/figures"
    for bound in $1; do
        awk -v name="${bound%=*}" -v most="${bound#*=}" '$2 == name && $3 <= most { ok = 1 }
            END { exit !ok }' "$work/figures" || { echo "expected at most: $bound" && return 1; }
    done
}

# Counts that must not grow with the pairs of ranks, or with time. A thread that ticks wakes 500 times a second.
full_host() {
    local run=("$tests/on-library" "$on" shm "${launcher[@]}") ranks=512 transport
    [[ $library == ucr ]] || return 0
    job "$mpi/full-host/computing" at_most wake-ups=100 "${run[@]}" -n 2 "$programs/full_host" computing 3000
    limit=300 job "$mpi/full-host/64-ranks" at_most 'shared=200e6 descriptors=120 wake-ups=150' \
        "${run[@]}" -n 64 "$programs/full_host" all-to-all 4096 70
    full || return 0
    for transport in shm tcp; do
        limit=900 launch $transport full-host/$ranks-ranks $ranks "$programs/full_host" all-to-all 8 3
        ranks=256
    done
}

own_programs() {
    local transport name
    local names=(messages threads datatypes windows staggered_finalize absent_target routes unchanged)
    [[ $mpi != openmpi ]] || names+=(full_host)
    [[ $mpi == mpich ]] || names+=(openshmem)
    prepare "$mpi/build" build "${make_variables[@]}" "${names[@]/#/$programs/}"
    no_fallback
    with_defaults
    for transport in shm tcp; do
        for name in messages datatypes staggered_finalize; do
            launch $transport $name 4 "$programs/$name"
        done
        launch $transport threads 2 "$programs/threads"
        for name in create allocate dynamic; do
            launch $transport windows/$name 4 "$programs/windows" $name
        done
        shared_windows $transport
        # MPICH carries locks in its own messages, and has no OpenSHMEM.
        [[ $mpi != mpich ]] || continue
        launch $transport absent_target 3 "$programs/absent_target"
        launch $transport openshmem 4 "$programs/openshmem" "${transport/shm/mapped}"
    done
    [[ $mpi != openmpi ]] || full_host
}

two_hosts() {
    local name shell=$root/$tests/two-hosts spread=("${launcher[0]}")
    if ! require iproute2; then
        skip "$mpi/two-hosts" "$reason"
        return
    fi
    case $mpi in
    mpich) spread+=(-launcher ssh -launcher-exec "$shell" -iface wire -hosts) ;;
    *) spread+=(--mca plm_rsh_agent "$shell" --host) ;;
    esac
    for name in routes messages "windows create"; do
        # shellcheck disable=SC2086 # the name includes the program's argument
        job "$mpi/two-hosts/${name% *}" $tests/two-hosts $tests/on-library "$on" any \
            "${spread[@]}" 192.0.2.1:2,192.0.2.2:2 -n 4 "$programs"/$name
    done
    if [[ $mpi == mpich ]]; then
        MPIR_CVAR_NOLOCAL=0 job "$mpi/two-hosts/own-shared-memory" $tests/two-hosts \
            $tests/on-library "$on" any "${spread[@]}" 192.0.2.1:2,192.0.2.2:2 -n 4 "$programs/routes"
    elif [[ $library == ucr ]]; then
        job "$mpi/two-hosts/forwarding" \
            $tests/two-hosts tools/ucr/tests/forwarding "$prefix" "${launcher[0]}"
    fi
}

# leave_out NAME: sets $left_out to the options with which mpi4py's main.py skips that check's exclusions.
leave_out() { mapfile -t left_out < <(exclusions "$1" | sed 'i-x'); }

# mpi4py TRANSPORT GROUP RANKS OPTION...: the modules that main.py's options choose.
mpi4py() {
    local name=$mpi/$1/mpi4py/$2 left_out
    selected "$name" || return 0
    leave_out "$name"
    limit=400 launch "$1" "mpi4py/$2" "$3" "$python" -B "$DEP_MPI4PY_TESTS/main.py" -v \
        --no-builddir "${@:4}" "${left_out[@]}"
}

mpi4py_suite() {
    local transport group others=()
    local -A modules=([point-to-point]='^test_(p2p|msg|request)' [collectives]='^test_cco'
        [one-sided]='^test_(rma|win)' [sync]='^test_util_sync' [spawn]='^test_(spawn|dynproc)')
    if ! require mpi4py-tests system-mpi4py; then
        skip "$mpi/mpi4py" "$reason"
        return
    fi
    if [[ $mpi == system-openmpi ]]; then python=$DEP_SYSTEM_MPI4PY/bin/python; fi
    for group in "${!modules[@]}"; do others+=(-e "${modules[$group]}"); done
    for transport in shm tcp; do
        if [[ $mpi != system-openmpi ]] && { full || [[ $transport == shm ]]; }; then
            for group in point-to-point collectives one-sided sync; do
                mpi4py $transport $group 2 -i "${modules[$group]}"
            done
            mpi4py $transport other 2 "${others[@]}"
            if full; then mpi4py $transport spawn 2 -i "${modules[spawn]}"; fi
        fi
        # Without NumPy the same tests run on fewer element types.
        for group in point-to-point collectives; do
            if full && [[ $mpi != mpich ]]; then
                mpi4py $transport $group-on-4 4 --no-numpy -i "${modules[$group]}"
            elif ! full && [[ $mpi == system-openmpi || $transport == tcp ]]; then
                mpi4py $transport $group-on-2 2 --no-numpy -i "${modules[$group]}"
            fi
        done
    done
}

mpich_suite() {
    local transport program ranks arguments line lines=() built=$cache/mpich-tests-built/$mpi
    if ! require mpich-tests; then
        skip "$mpi/suite" "$reason"
        return
    fi
    while read -r program ranks arguments; do
        full || [[ $program == *+ ]] || continue
        program=${program%+}
        if ! grep -qsw "${program##*/}" "$DEP_MPICH_TESTS/${program%/*}/Makefile.am"; then
            skip "$mpi/suite/$program" "not in this distribution's version of MPICH"
        elif selected "$mpi/shm/suite/$program" || selected "$mpi/tcp/suite/$program"; then
            lines+=("$program $ranks $arguments")
        fi
    done < <(grep '^[^#]' $tests/mpich-suite.txt)
    ((${#lines[@]})) || return 0

    local targets=("${lines[@]%% *}")
    prepare "$mpi/suite/build" build "${make_variables[@]}" OUT="$built" SUITE="$DEP_MPICH_TESTS" \
        "${targets[@]/#/$built/suite/}"
    for transport in shm tcp; do
        for line in "${lines[@]}"; do
            read -r program ranks arguments <<<"$line"
            # shellcheck disable=SC2086 # several arguments
            limit=180 job "$mpi/$transport/suite/$program" saying 1 '^ No Errors' \
                $tests/on-library "$on" $transport "${launcher[@]}" -n "$ranks" \
                "$built/suite/$program" $arguments
        done
    done
}

# pair TRANSPORT WHAT ARGUMENT...: a server and its client, as test/mpi/client-server takes them.
pair() { job "ucx-tools/$1/$2" $tests/on-library "$on" "$1" $tests/client-server "${@:3}"; }

# The time that ucx_perftest reports for a run lies within the run, and is most of it. The run is
# lengthened until start-up is a small part of it, however busy the machine is.
perftest_agrees_with_the_clock() {
    local count=1000000 start wall=0 reported=0 table
    until ((wall > 1000000 && reported > wall * 8 / 10)); do
        ((wall < 15000000)) || return 1
        count=$((count * 3)) start=${EPOCHREALTIME//[.,]/}
        table=$("$@" -l -t tag_bw -n $count -f -v)
        wall=$((${EPOCHREALTIME//[.,]/} - start))
        reported=$(tail -n 1 <<<"$table" | awk -F, '{ printf "%d", 1e6 * $1 / $NF }')
        echo "reported $reported us, wall clock $wall us"
        ((reported <= wall)) || return 1
    done
}

# Programs compiled against UCX's headers and linked against UCR alone.
c_interface() {
    if [[ $1 == gpu ]]; then
        LD_LIBRARY_PATH=$(test/fake-cuda/build checked)
        export LD_LIBRARY_PATH
    fi
    bindings/ucx/tests/run "$prefix" "$DEP_OPENMPI" "$1"
}

ucx_tools() {
    local transport test size mode sizes built=$target/mpi-tests/ucx
    local perftest=$DEP_OPENMPI/bin/ucx_perftest hello=$built/examples/ucp_hello_world
    local sockets=$built/examples/ucp_client_server
    prepare ucx-tools/build build OUT="$built" UCX="$DEP_OPENMPI" "$hello" "$sockets"

    job ucx-tools/info saying 1 version $tests/on-library "$on" shm "$DEP_OPENMPI/bin/ucx_info" -v
    limit=120 job ucx-tools/perftest-clock \
        perftest_agrees_with_the_clock $tests/on-library "$on" shm "$perftest"

    for transport in shm tcp; do
        for test in {tag,tag_sync,ucp_am,stream,ucp_put}_{lat,bw} ucp_{get,add,fadd,swap,cswap}; do
            sizes=(8 300000)
            if [[ $test == *add || $test == *swap ]]; then sizes=(8 4); fi
            full || sizes=(8)
            for size in "${sizes[@]}"; do
                pair $transport "perftest/$test/$size" "$perftest" -- \
                    "$perftest" 127.0.0.1 -t "$test" -s "$size" -n 100 -w 10 -f
            done
        done
        for mode in b:polling w:wait f:descriptor; do
            pair $transport "hello-world/${mode#*:}" "$hello" "-${mode%:*}" -- \
                "$hello" "-${mode%:*}" -n 127.0.0.1
        done
        for mode in tag am stream; do
            for size in 16 300000; do
                pair $transport "client-server/$mode/$size" --endless \
                    "$sockets" -l 127.0.0.1 -c $mode -s $size -- \
                    "$sockets" -a 127.0.0.1 -c $mode -s $size
            done
        done
    done
}

for name in openmpi mpich system-openmpi; do
    use_mpi $name || continue
    own_programs
    two_hosts
    mpi4py_suite
    if [[ $mpi == mpich ]]; then mpich_suite; fi
    # The others are built without UCC.
    # shellcheck source=test/mpi/collectives.sh
    if [[ $mpi == openmpi ]]; then source $tests/collectives.sh; fi
    # shellcheck source=test/mpi/inspection.sh
    if [[ $library == ucr && $mpi != system-openmpi ]]; then source $tests/inspection.sh; fi
done
if ! require openmpi; then
    skip ucx-tools "$reason"
    skip c-interface "$reason"
    return
fi
ucx_tools
# The cases that claim to show UCX's behaviour are held to UCX, whichever library is under test.
for name in shm tcp; do
    limit=300 job c-interface/on-ucx/$name bindings/ucx/tests/run ucx "$DEP_OPENMPI" $name
done
if ! require pkg-config; then
    skip c-interface "$reason"
elif [[ $library == ucr ]]; then
    for name in exports shm tcp gpu; do
        limit=300 job c-interface/$name c_interface $name
    done
fi
