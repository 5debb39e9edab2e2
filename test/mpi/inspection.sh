# shellcheck shell=bash disable=SC2154
# The mpi stage's checks of `ucr inspect`, `ucr top` and `ucr run --report`, named MPI/PLACE/inspection/CASE.

# inspection PLACE CASE [RANKS]
inspection() {
    local run=("$tests/on-library" "$on" "$1") start=("${launcher[@]}") name=$mpi/$1/inspection/$2${3:+-on-$3}
    if [[ $1 == two-hosts ]]; then
        require iproute2 || { skip "$name" "$reason" && return; }
        run=("$tests/two-hosts" "$tests/on-library" "$on" any)
        start+=(--mca plm_rsh_agent "$root/$tests/two-hosts" --host "192.0.2.1:2,192.0.2.2:2" --map-by node:oversubscribe)
    fi
    limit=400 job "$name" "${run[@]}" "$python" "$tests/inspection.py" "$2" "${3:-4}" "$prefix" \
        "$programs/inspected" "${start[@]}"
}

prepare "$mpi/inspection/build" build "${make_variables[@]}" "$programs/inspected"
for what in wrong-tag wrong-tag-reversed both-send skips stopped computes healthy report; do
    inspection shm $what
done
if [[ $mpi == openmpi ]]; then
    inspection shm wrong-tag 64
    inspection shm another-user 2
    inspection shm report-when-killed
    inspection tcp report-from-ranks
    inspection two-hosts wrong-tag
    inspection two-hosts report
    OMPI_MCA_coll_ucc_enable=0 inspection tcp skips
fi
