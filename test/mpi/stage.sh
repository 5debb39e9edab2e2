# shellcheck shell=bash disable=SC2154,SC2034
# What the mpi and cluster stages share. It is false, after a skip, if they cannot run.

tests=test/mpi

build() { make -s -j"$(nproc)" -C "$tests" "$@"; }

# use_mpi NAME: sets $mpi, $launcher, $make_variables and $programs, or skips that MPI.
use_mpi() {
    local bin suffix=''
    mpi=$1
    case $mpi in
    openmpi) require openmpi && bin=$DEP_OPENMPI/bin ;;
    mpich) require mpich && bin=$DEP_MPICH/bin ;;
    system-openmpi) require system-openmpi && bin=$DEP_SYSTEM_OPENMPI/bin suffix=.openmpi ;;
    esac || {
        skip "$mpi" "$reason"
        return 1
    }
    python=$bin/python
    launcher=("$bin/mpiexec$suffix")
    if [[ $mpi == mpich ]]; then launcher+=(-hosts 127.0.0.1); fi
    programs=$target/mpi-tests/$mpi
    make_variables=(OUT="$programs" MPICC="$bin/mpicc$suffix" OSHCC="$bin/oshcc")
    if [[ $mpi == mpich ]]; then make_variables+=(LDFLAGS="-Wl,-rpath,$DEP_MPICH/lib"); fi
}

# saying COUNT PATTERN COMMAND...: the command succeeds, and at least COUNT of its lines match.
saying() {
    "${@:3}" 2>&1 | tee "$work/output"
    (($(grep -ciE "$2" "$work/output") >= $1)) || ! echo "expected $1 lines that match: $2"
}

if ! require make; then
    skip all "$reason"
    return 1
fi
