# shellcheck shell=bash disable=SC2154
# The mpi stage's checks of UCR's collectives under Open MPI, named openmpi/PLACE/collectives/WHAT. A PLACE is
# shm, tcp or two-hosts. WHAT starts with `all` if every collective is turned on, and not only the default ones.

# counted RANKS 'COUNTER...' COMMAND...: the command succeeds, and at least so many ranks have each
# counter above zero. One that starts with ! is zero on every rank. Its output matches $says.
counted() {
    local counter lines=$work/counters
    UCX_LOG_LEVEL=info "${@:3}" 2>&1 | tee "$lines" | grep -av 'UCR INFO \([^c]\|con\)' || ((PIPESTATUS[0] == 0))
    grep -q "${says-}" "$lines" || [[ -z ${says-} ]]
    [[ $library == ucr ]] || return 0
    for counter in $2; do
        case $counter in
        !*) ! grep -q " ${counter#!}=[1-9]" "$lines" ;;
        *) (($(grep -ac "collectives of rank.* $counter=[1-9]" "$lines") >= $1)) ;;
        esac || { echo "expected on $1 ranks: $counter" && return 1; }
    done
}

# collective PLACE WHAT RANKS 'COUNTER...' COMMAND...
collective() {
    local run=("$tests/on-library" "$on" "$1" "${launcher[@]}") counters=$4
    if [[ $1 == two-hosts ]]; then
        require iproute2 || { skip "$mpi/$1/collectives/$2" "$reason" && return; }
        run=("$tests/two-hosts" "$tests/on-library" "$on" any "${launcher[@]}" --mca plm_rsh_agent
            "$root/$tests/two-hosts" --host "192.0.2.1:$((($3 + 1) / 2)),192.0.2.2:$(($3 / 2))")
    fi
    if [[ $2 == all* ]]; then local -x OMPI_MCA_coll_ucc_cts=$every_collective; fi
    if [[ $library == ucx ]]; then local -x OMPI_MCA_coll_ucc_enable=1 OMPI_MCA_coll_ucc_priority=100; fi
    limit=${limit:-180} job "$mpi/$1/collectives/$2" counted "$3" "$counters" "${run[@]}" -n "$3" "${@:5}"
}

# ends_the_job WHAT: no rank returns from a collective that has failed.
ends_the_job() {
    saying 1 'ends the job: .*another count' failing \
        "$tests/on-library" "$on" shm "${launcher[@]}" -n 3 "$programs/communicators" "${1//-/_}"
    ! grep -q 'went on' "$work/output"
}

every_collective=$(echo {,i}{barrier,bcast,{all,}reduce,reduce_scatter{,_block},{gather,scatter,allgather,alltoall}{,v}})
every_collective=${every_collective// /,}
reductions='barrier reduce all-reduce reduce-scatter'
others='broadcast gather scatter all-gather all-to-all'

collectives_on_the_host() {
    local what
    collective shm default 3 "$reductions shared-memory !${others// / !}" "$programs/collectives" h
    collective shm all 5 "$reductions $others shared-memory" "$programs/collectives" h
    collective tcp all 3 "$reductions $others !shared-memory" "$programs/collectives" h
    collective two-hosts all 5 "$reductions $others shared-memory" "$programs/collectives" h
    for what in many threads kinds idup agree unfinished; do
        collective shm $what 3 all-reduce "$programs/communicators" $what
    done
    for what in differing differing-started; do
        if [[ $library == ucr ]]; then job "$mpi/shm/collectives/$what" ends_the_job $what; fi
    done
    collective shm spawn 2 all-reduce "$programs/communicators" spawn
    collective shm interface 3 'all-reduce reduce-scatter scatter all-gather' "$programs/ucc"
    if full; then limit=600 collective shm huge 2 reduce-scatter "$programs/communicators" huge; fi
}

# On the stand-in driver, which has two GPUs.
collectives_on_gpus() {
    [[ $library == ucr ]] || return 0
    prepare stand-in build_stand_in
    local -x LD_LIBRARY_PATH
    LD_LIBRARY_PATH=$(<"$work/stand-in")
    # The place `shm` leaves the GPU's transports out, which a reduction must bear.
    collective shm gpu 3 gpu-kernel "$programs/collectives" d
    collective shm gpu-each 3 gpu-kernel "$programs/collectives" D
    FAKE_CUDA_PEER_ACCESS=0 collective shm gpu-apart 2 'gpu-staged !gpu-kernel' "$programs/collectives" D
    # A pool's long buffers reach the kernel through copies.
    collective shm gpu-pool 2 'gpu-kernel gpu-staged' "$programs/collectives" p
    collective defaults all-on-gpu 3 "$others gpu-kernel gpu-staged" "$programs/collectives" dhmp
    # The second host is given no environment.
    collective two-hosts gpu 4 'gpu-kernel gpu-staged' -x LD_LIBRARY_PATH "$programs/collectives" D
    if full; then collective tcp gpu 3 'gpu-staged !gpu-kernel' "$programs/collectives" dh; fi
}

collectives_in_mpi4py() {
    local place ranks which counters left_out suite=("$python" -B "$DEP_MPI4PY_TESTS/main.py" --no-builddir)
    if ! full; then
        limit=400 collective shm all-in-mpi4py 3 "$reductions $others" "${suite[@]}" --no-numpy -i '^test_cco'
        return
    fi
    # Spawning has its own check, as it needs room for the children.
    suite+=(-e '^test_(spawn|dynproc)')
    for place in shm tcp two-hosts; do
        leave_out "$mpi/$place/collectives/mpi4py"
        for ranks in 2 3 5; do
            for which in default all; do
                counters=$reductions
                if [[ $which == all ]]; then counters+=" $others"; fi
                limit=1200 collective $place $which-in-mpi4py-on-$ranks $ranks "$counters" \
                    "${suite[@]}" "${left_out[@]}"
            done
        done
    done
}

collectives_in_mpich_suite() {
    local program ranks arguments way ways line lines=() built=$cache/mpich-tests-built/$mpi
    while read -r program ranks arguments; do
        if full; then
            ways=({shm,tcp,two-hosts}/collectives/{default,all})
        elif [[ $program == *+ ]]; then
            ways=(shm/collectives/all)
        else
            continue
        fi
        if ! grep -qsw "${program%[+-]}" "$DEP_MPICH_TESTS/coll/Makefile.am"; then
            skip "$mpi/collectives/suite/${program%[+-]}" "not in this distribution's version of MPICH"
            continue
        fi
        for way in "${ways[@]}"; do
            if [[ $program != *- || $way == */default ]] && selected "$mpi/$way-in-suite/${program%[+-]}"; then
                lines+=("${program%[+-]} $way $ranks $arguments")
            fi
        done
    done < <(grep '^[^#]' "$tests/mpich-collectives.txt")
    ((${#lines[@]})) || return 0
    local targets=("${lines[@]%% *}")
    prepare "$mpi/collectives/suite/build" build "${make_variables[@]}" OUT="$built" \
        SUITE="$DEP_MPICH_TESTS" "${targets[@]/#/$built/suite/coll/}"
    for line in "${lines[@]}"; do
        read -r program way ranks arguments <<<"$line"
        # Each program ends with a reduction of its errors.
        # shellcheck disable=SC2086 # several arguments
        says='^ No Errors' collective "${way%%/*}" "${way##*/}-in-suite/$program" "$ranks" reduce \
            "$built/suite/coll/$program" $arguments
    done
}

prepare "$mpi/collectives/build" build "${make_variables[@]}" "$programs"/{collectives,communicators,ucc}
collectives_on_the_host
collectives_on_gpus
if require mpi4py-tests; then collectives_in_mpi4py; else skip "$mpi/collectives/mpi4py" "$reason"; fi
if require mpich-tests; then collectives_in_mpich_suite; else skip "$mpi/collectives/suite" "$reason"; fi
