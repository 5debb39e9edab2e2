# shellcheck shell=bash disable=SC2154
# NCCL's plugin: its contract and its failures through the C table, then PyTorch if there is a GPU.
time_limit 900 2400

# shellcheck source=test/nccl/stage.sh
source test/nccl/stage.sh || return 0

# Any other name could stand in for one of the application's.
exports() {
    nm -D --defined-only --format=just-symbols "$prefix/lib/libnccl-net-ucr.so" |
        diff - <(printf '%s\n' ncclNetPlugin_v11 ucr_nccl_counters)
}
check exports exports

for transport in shm tcp; do
    scenarios $transport contract test/nccl/run
done
scenarios shm speed test/nccl/run

if python3 -c 'import torch; exit(not torch.cuda.is_available())' 2>/dev/null; then
    pattern='' listed=$(test/nccl/pytorch.py "$prefix" --list)
    for name in $listed; do
        if selected "pytorch/$name"; then pattern+="|^$name\$"; fi
    done
    if [[ -n $pattern ]]; then record_each pytorch test/nccl/pytorch.py "$prefix" "${pattern#|}"; fi
else
    skip pytorch "it needs a real GPU, and python3 with PyTorch"
fi
