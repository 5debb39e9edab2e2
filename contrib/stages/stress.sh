# shellcheck shell=bash disable=SC2154
# The 27 stress scenarios, through NCCL's plugin, on every transport. They run at their full counts,
# except in the quick form's Soft-RoCE guest. That one boot serves the plugin's contract too.
time_limit 1200 3600

# shellcheck source=test/nccl/stage.sh
source test/nccl/stage.sh || return 0

for transport in shm tcp; do
    scenarios $transport stress test/nccl/run
done

quick=(--quick)
if full; then quick=(); fi
if require verbs softroce; then
    # The guest has no GPU of the host's, so it always gets the stand-in.
    prepare stand-in build_stand_in
    scenarios verbs 'stress|contract' env LD_LIBRARY_PATH="$(<"$work/stand-in")" \
        SOFTROCE_DEVICES=4 SOFTROCE_TIMEOUT=3000 "$DEP_SOFTROCE" test/nccl/run "${quick[@]}"
else
    skip verbs "$reason"
fi
