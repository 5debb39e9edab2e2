# shellcheck shell=bash disable=SC2154,SC2034
# What a cluster's users run: jobs under Slurm, named slurm/MPI/WHAT, and LAMMPS beside its results on UCX.
time_limit 600 1200

if [[ $library == ucx ]]; then
    skip all "it tests \`ucr run\`, and makes its own baseline"
    return
fi
# shellcheck source=test/mpi/stage.sh
source test/mpi/stage.sh || return 0
install_ucr

# connected RANKS TRANSPORT COMMAND...: the command succeeds, and so many processes have reached a peer through UCR.
connected() {
    UCX_LOG_LEVEL=info saying "$1" 'running on UCR' "${@:3}"
    (($(sed -n "s/] UCR INFO connected to rank .* over $2.*//p" "$work/output" | sort -u | wc -l) == $1)) ||
        ! echo "expected $1 processes that are connected over $2"
}

slurm() { test/cluster/with-slurm "$DEP_SLURM" "$@"; }

# With no more settings than a crowded host needs, and one that gives UCR the traffic within it.
as_user() {
    PATH=$prefix/bin:$PATH OMPI_MCA_mpi_yield_when_idle=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 MPIR_CVAR_NOLOCAL=1 \
        slurm "$@"
}

# The srun commands of the manual's page on MPI that suit the current one. The quick form has fewer ranks.
commands_of_the_manual() {
    local command ranks commands=()
    mapfile -t commands < <(grep -oE 'srun [^`|]*ucr run (PROGRAM|\./program)' docs/mpi.md |
        sed "/--mpi/{/$SLURM_MPI_TYPE/!d}; s|[^ ]*\$|$programs/datatypes|")
    ((${#commands[@]})) || { echo "docs/mpi.md has no such command" && return 1; }
    for command in "${commands[@]}"; do
        [[ $command =~ -n\ ([0-9]+) ]]
        ranks=${BASH_REMATCH[1]}
        full || command=${command/-n $ranks/-n 8} ranks=8
        connected "$ranks" shm as_user sh -xc "$command"
    done
}

slurm_jobs() {
    local transport on=("$tests/on-library" "$prefix") name=slurm/$mpi limit=120
    local -x SLURM_MPI_TYPE=$1
    prepare "$name/build" build "${make_variables[@]}" "$programs"/{messages,datatypes,inspected}
    for transport in shm tcp; do
        check "$name/$1/$transport" connected 4 $transport \
            slurm srun --mpi="$1" -n 4 "${on[@]}" $transport "$programs/messages"
    done
    limit=600 check "$name/manual" commands_of_the_manual
    check "$name/srun-under-ucr-run" connected 4 shm slurm "${on[@]}" shm srun -n 4 "$programs/datatypes"
    # The launcher takes its ranks from the allocation, and has a process manager of its own.
    SLURM_MPI_TYPE=none OMPI_MCA_oob_tcp_if_include=lo check "$name/sbatch" connected 4 shm \
        slurm test/cluster/batch-job "${on[@]}" any "${launcher[0]}" "$programs/datatypes"
    [[ $mpi != system-openmpi ]] || return 0
    check "$name/inspect" as_user test/cluster/hung-job "$python" "$programs/inspected" \
        "$(grep -l 'srun.* ucr inspect' "$work"/snippets/*.sh | head -n 1)"
    check "$name/report" as_user "$python" "$tests/inspection.py" report-from-ranks 4 "$prefix" "$programs/inspected" srun
}

# lammps LIBRARY TRANSPORT RESULTS
lammps() {
    mkdir "$3"
    OMP_NUM_THREADS=1 "$tests/on-library" "$1" "$2" "$DEP_LAMMPS/bin/mpiexec" -n 4 \
        "$DEP_LAMMPS/bin/lmp" -in test/cluster/salt.lammps -var results "$3" -log none -nocite
}

same_as_on_ucx() {
    connected 4 "$1" lammps "$prefix" "$1" "$work/lammps-$1"
    (($(grep -c 'collectives of rank.* all-reduce=[1-9]' "$work/output") == 4))
    (($(wc -l <"$work/lammps-ucx/atoms") > 4096 && $(wc -l <"$work/lammps-ucx/energies") > 10))
    diff -r "$work/lammps-ucx" "$work/lammps-$1"
}

if require slurm; then
    prepare snippets test/docs/snippets "$work/snippets"
    if use_mpi openmpi; then slurm_jobs pmix; fi
    if use_mpi system-openmpi; then slurm_jobs pmix; fi
    if use_mpi mpich; then slurm_jobs pmi2; fi
else
    skip slurm "$reason"
fi

selected lammps/shm || selected lammps/tcp || return 0
if ! require lammps; then
    skip lammps "$reason"
    return
fi
prepare lammps/on-ucx lammps ucx shm "$work/lammps-ucx"
for transport in shm tcp; do
    limit=180 check lammps/$transport same_as_on_ucx $transport
done
