# shellcheck shell=bash disable=SC2154
# What the nccl and stress stages share. It is false, after a skip, if they cannot run.

# record_each NAME COMMAND...: runs a command that prints "ok|skip|FAIL WHAT SECONDS [REASON]" for
# each of its checks, and records those as NAME/WHAT. If a guest is booted again, the failures of
# the first boot stand.
record_each() {
    local outcome what time detail
    run_limited "$@"
    while read -r outcome what time detail; do
        if [[ $outcome == FAIL ]]; then detail=$log; fi
        record "$outcome" "$1/$what" "$time" "$detail"
    done < <(awk '/^(ok|skip|FAIL) / && !seen[$1, $2]++' "$log")
    if ((status != 0)); then record_status "$1"; fi
}

# scenarios TRANSPORT GROUP COMMAND...: gives the command the group's scenarios for that transport,
# unless --only leaves them out.
scenarios() {
    local group name needs names=()
    while read -r group name _ needs; do
        if [[ $group =~ ^($2)$ && ${needs:-$1} == "$1" ]] && selected "$1/$name"; then names+=("$name"); fi
    done <"$work/scenarios"
    if ((${#names[@]})); then record_each "$1" "${@:3}" "$prefix" "$1" "${names[@]}"; fi
}

list_scenarios() { test/nccl/run --list >"$work/scenarios"; }

if [[ $library == ucx ]]; then
    skip plugin "the plugin is UCR's own"
    return 1
elif ! require system-openmpi; then
    skip plugin "$reason"
    return 1
fi
export MPICC=$DEP_SYSTEM_OPENMPI/bin/mpicc.openmpi MPIRUN=$DEP_SYSTEM_OPENMPI/bin/mpirun.openmpi
export UCR_TEST_PROGRAMS=$target/mpi-tests UCR_TEST_NEEDS_GPU=1
install_ucr
prepare build list_scenarios
if ! nvidia-smi -L >/dev/null 2>&1; then
    prepare stand-in build_stand_in
    LD_LIBRARY_PATH=$(<"$work/stand-in")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export LD_LIBRARY_PATH
fi
