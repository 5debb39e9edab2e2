# shellcheck shell=bash disable=SC2154
# The verbs transport on Soft-RoCE. Everything is built here and runs in one boot of the guest, whose
# results are then reported check by check.
time_limit 1200 3600

if [[ $library == ucx ]]; then
    skip all "it tests UCR's own transport"
    return
elif ! require verbs softroce; then
    skip all "$reason"
    return
fi
use_workspace
install_ucr
crossing=test/rdma/crossing queued=()

loads_verbs_at_run_time() {
    local file
    for file in "$prefix"/bin/ucr "$prefix"/lib/ucr/libucp.so.0 "$prefix"/lib/libnccl-net-ucr.so; do
        grep -q libibverbs.so.1 "$file"
        readelf -d "$file" | grep NEEDED | tee "$work/needed"
        if grep -qE 'ibverbs|rdmacm' "$work/needed"; then false; fi
    done
}
check no-link loads_verbs_at_run_time

for name in one-clock dead-kernel failing-command; do
    check boot/$name test/rdma/boot $name
done

# queue check|suite NAME SECONDS COMMAND...: a check that runs in the guest.
queue() {
    selected "$2" || return 0
    local file=$work/${2//\//-}
    queued+=("$1 $2 $file")
    printf '%q ' test/rdma/run-once "$file" "${@:3}" >>"$work/job"
    echo >>"$work/job"
}

build_suite() {
    cargo test "${workspace[@]}" --config "target.'cfg(all())'.runner='realpath'" --test "$1" >"$work/suite"
}

# queue_suite NAME SECONDS SUITE ARGUMENT...: a Rust suite, after the settings in $environment and under $wrapper.
# It runs without nextest, as starting a process for each case is slow on an emulated processor.
queue_suite() {
    selected "$1" || return 0
    prepare "$1/build" build_suite "$3"
    queue suite "$1" "$2" "${wrapper[@]}" $crossing 200 env "${environment[@]}" \
        "$(<"$work/suite")" --test-threads 1 "${@:4}"
}

build_c() { "${CC:-cc}" -O2 -Wall -Wextra -Werror -pthread -o "$work/$1" "${@:2}"; }
prepare layer build_c quirks.so -shared -fPIC test/rdma/quirks.c
prepare stand-in build_stand_in
layer=LD_PRELOAD=$work/quirks.so stand_in=LD_LIBRARY_PATH=$(<"$work/stand-in")
direct=("$layer" QUIRKS_PLAY=dma-bufs "$stand_in" FAKE_CUDA_DMA_BUFS=1 FAKE_CUDA_DEVICES=8)

environment=() wrapper=()
queue_suite device 1200 rdma --skip quirks:: --skip gpus:: --skip nearest::
environment=("$layer")
queue_suite quirks 900 rdma quirks::
environment=()
if full; then
    queue_suite conformance 600 conformance rdma --skip rdma_datagrams --skip rdma_moving
    # The counts of the long forms are for real processors.
    environment=(-u UCR_TEST_FULL)
    queue_suite protocols 1500 protocols ::rdma --skip gpu_
    queue_suite holes 300 faults succeeds/rc
else
    queue_suite conformance 300 conformance rdma::
    queue_suite protocols 600 protocols ::rdma --skip ::rdma:: --skip a_batch_has
    queue_suite holes 120 faults a_send_from_one_never_succeeds/rc
fi
weather=(-u UCR_TEST_FULL "$layer" QUIRKS_PLAY=bad-weather)
environment=("${weather[@]}" UCR_TEST_RDMA=UCR_IB_BUSY=inf)
# Every case runs on connected queue pairs above, so the quick form repeats only some.
left_out=(--skip={withdrawal,layouts,stream,remote_memory,batches,refusals}::)
if full; then left_out=(--skip a_batch_has); fi
queue_suite datagrams/protocols 600 protocols ::rdma --skip ::rdma:: "${left_out[@]}"
queue_suite moving/conformance 600 conformance rdma_moving::
queue_suite datagrams/conformance 600 conformance rdma_datagrams::
if full; then
    environment=("${weather[@]}" 'UCR_TEST_RDMA=UCR_IB_BUSY=8k,UCR_IB_IDLE=0')
    queue_suite moving/protocols 900 protocols ::rdma --skip ::rdma:: --skip a_batch_has
fi
environment=()
queue_suite groups 300 groups soft_roce
cases=messages_arrive
if full; then cases=''; fi
environment=(-u UCR_TEST_FULL "$stand_in")
queue_suite gpu-staged 900 protocols "$cases::rdma::gpu_cuda_cuda"
environment=(-u UCR_TEST_FULL "${direct[@]}")
queue_suite gpu-direct/protocols 900 protocols "$cases::rdma::gpu_cuda_cuda"
queue_suite gpu-direct/registration 300 rdma gpus::

for name in info perf locked-memory no-library; do
    queue check tool/$name 120 test/rdma/tool "$prefix/bin/ucr" $name
done

# build_tallied NAME LIBRARY: a program that counts what libibverbs is asked for.
build_tallied() {
    build_c "$1" -rdynamic test/rdma/{"$1",tally}.c \
        -isystem "$DEP_OPENMPI/include" -L"$DEP_OPENMPI/lib" -Wl,-rpath,"$DEP_OPENMPI/lib" -l"$2"
}

if require openmpi mpi4py-tests; then
    prepare beside-ucx/build build_tallied cost ucp
    queue check beside-ucx 300 test/rdma/beside-ucx "$prefix" "$work/cost"
    # shellcheck disable=SC2016 # each rank's shell picks its device
    two_ranks=(env 'UCX_TLS=rc,self' test/mpi/on-library "$prefix" any
        "$DEP_OPENMPI/bin/mpiexec" -n 2 sh -c 'UCX_NET_DEVICES=rxe$OMPI_COMM_WORLD_RANK:1 "$@"' -)
    queue check mpi4py 600 $crossing 1000 "${two_ranks[@]}" \
        "$DEP_OPENMPI/bin/python" -B "$DEP_MPI4PY_TESTS/main.py" -v --no-builddir --no-numpy \
        -i '^test_p2p_buf\b' -x Self -x Dup
    prepare no-userfaultfd/build build_tallied unwatched mpi
    queue check no-userfaultfd 300 $crossing 1000 "${two_ranks[@]}" "$work/unwatched"
    if full; then
        queue check no-userfaultfd/moved-onto 600 test/rdma/moved-onto "$prefix" "${two_ranks[@]:5}" "$work/unwatched"
    fi
else
    for name in beside-ucx mpi4py no-userfaultfd; do skip $name "$reason"; done
fi

# These come last, as they add devices for a while.
environment=("${direct[@]}") wrapper=(test/rdma/on-tree eight-gpus)
queue_suite nearest/transfers 600 rdma nearest::
prepare nearest/build build_c nccl-devices test/rdma/nccl-devices.c -ldl
queue check nearest/nccl 200 "${wrapper[@]}" env "${direct[@]}" UCR_IB_RECEIVE_BUFFERS=32 \
    "$work/nccl-devices" "$prefix/lib/libnccl-net-ucr.so"
for name in eight-gpus two-sockets; do
    queue check nearest/$name 120 test/rdma/on-tree $name env "${direct[@]}" test/rdma/tool "$prefix/bin/ucr" $name
done

replay_check() {
    local outcome time
    cat "$1.errors" "$1.output"
    read -r outcome time <"$1.status"
    echo "it ended with status $outcome after $time s in the guest"
    ((outcome == 0))
}

# The guest has all that its suites need, so none of their cases may skip.
replay_suite() {
    sed -En 's/^test +(.* \.\.\. (FAILED|ignored))/NOTE \1/p' "$1.output"
    replay_check "$1"
    grep -E '^test result: ok\. [1-9][0-9]* passed; 0 failed; 0 ignored' "$1.output"
}

((${#queued[@]})) || return 0
export SOFTROCE_DEVICES=4 SOFTROCE_TIMEOUT=$((deadline - SECONDS - 30)) SOFTROCE_SHARE=$work
run_limited guest "$DEP_SOFTROCE" bash "$work/job"
record_status guest
for line in "${queued[@]}"; do
    read -r how name file <<<"$line"
    check "$name" "replay_$how" "$file"
done
