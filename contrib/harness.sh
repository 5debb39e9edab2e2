# shellcheck shell=bash
# What a stage can call. A stage is a file contrib/stages/NAME.sh, which test_jenkins.sh sources in
# a subshell at the repository root, under `set -euo pipefail`.
#
#   time_limit QUICK FULL     seconds that the stage may take in each form; call it first
#   full                      true under --full, when UCR_TEST_FULL=1 is exported too
#   check NAME COMMAND...     runs a program or shell function and records the result. Its output is
#                             shown if it fails. Status 77 is a skip, the last line being the reason.
#                             `limit=SECONDS check ...` sets a limit tighter than the stage's.
#                             A line of its output that starts with `NOTE ` goes into the summary.
#   check_nextest NAME [VARIABLE=VALUE...] OPTION...
#                             runs `cargo nextest run` in the `checked` profile, and records each test.
#                             It fails if the options match no test, or if all of a suite's tests skip.
#   prepare NAME COMMAND...   a check that --only cannot leave out, and whose failure ends the stage
#   skip NAME REASON          records a skip
#   selected NAME             false if --only leaves NAME out, to avoid a costly set-up
#   require PART...           runs configure-env and takes on its variables. If a part cannot be
#                             had, sets $reason and is false: `require mpich || skip NAME "$reason"`
#   use_workspace             sets $features, with `ib` where it can be built, and two arrays that reuse
#                             the one shared build: `check_nextest NAME "${crates[@]}"`, and for cargo
#                             itself, `cargo test "${workspace[@]}"`
#   test_on_arm PROFILE OPTION...
#                             `cargo test` for aarch64 under qemu-user, after `require target-aarch64`
#   install_ucr               installs the `checked` build and sets $prefix, as in $prefix/bin/ucr
#   build_stand_in            builds the stand-in CUDA driver, and writes its folder to $work/stand-in
#
#   $root  the repository     $target  cargo's target folder     $cache  kept between runs
#   $work  an empty folder for this stage     $library  "ucr", or "ucx" under --library ucx
#
# Results are lines of "status, stage, name, seconds, detail" in $results, separated by tabs. The
# detail is the reason for a skip, or the log of a failure.
# shellcheck disable=SC2154,SC2034 # variables are shared with test_jenkins.sh and the stages

time_limit() {
    deadline=$((SECONDS + $1))
    if full; then deadline=$((SECONDS + $2)); fi
}

full() { [[ $form == full ]]; }

selected() { [[ $stage/$1 =~ $only ]]; }

# record STATUS NAME SECONDS DETAIL
record() {
    printf '%s\t%s\t%s\t%s\t%s\n' "$1" "$stage" "$2" "$3" "${4//[$'\t\n']/ }" >>"$results"
    printf '%-4s %s/%s (%s s)%s\n' "$1" "$stage" "$2" "$3" "${4:+: $4}"
}

skip() {
    if selected "$1"; then record skip "$1" 0 "$2"; fi
}

# True if process $1 ends within $2 seconds.
ends_within() { timeout --foreground "$2" tail --pid="$1" -s 0.03 -f /dev/null; }

# Launchers such as mpirun get time to stop their own children, which are in other groups.
stop_group() {
    kill -TERM -- "-$1" 2>/dev/null || return 0
    ends_within "$1" 5 || true
    kill -KILL -- "-$1" 2>/dev/null || true
}

# Runs NAME COMMAND... in a process group of its own, and sets $status, $seconds and $log.
run_limited() {
    local left=$((deadline - SECONDS)) start=${EPOCHREALTIME//[.,]/} job
    log=$logs/$stage-${1//[^A-Za-z0-9_.-]/-}.log
    if ((left <= 0)); then
        record FAIL "$1" 0 "the stage ran out of time here"
        exit 0
    fi
    if ((${limit:-left} < left)); then left=$limit; fi
    echo "\$ ${*:2}" >"$log"
    set -m
    (
        set +m -e
        if $in_background; then chrt --idle --pid 0 $BASHPID; fi
        "${@:2}"
    ) </dev/null >>"$log" 2>&1 &
    job=$!
    set +m
    # Where the output's reader has had the same signal, the shell's report of it brings a SIGPIPE.
    trap 'stop_group "$job"; exit 130' INT TERM HUP PIPE
    status=0
    if ends_within "$job" "$left"; then
        wait "$job" || status=$?
    else
        status=124
    fi
    stop_group "$job"
    trap - INT TERM HUP PIPE
    if ((status == 124)); then echo "timed out after $left s" >>"$log"; fi
    check=$stage/$1 awk 'sub(/^NOTE /, "") { print "note " ENVIRON["check"] ": " $0 }' "$log" >>"$notes"
    local tenths=$(((${EPOCHREALTIME//[.,]/} - start) / 100000))
    seconds=$((tenths / 10)).$((tenths % 10))
}

record_status() {
    case $status in
    0) record ok "$1" "$seconds" "" ;;
    77) record skip "$1" "$seconds" "$(tail -n 1 "$log")" ;;
    *)
        record FAIL "$1" "$seconds" "$log"
        tail -n 60 "$log" | sed 's/^/     | /'
        ;;
    esac
}

check() {
    selected "$1" || return 0
    run_limited "$@"
    record_status "$1"
}

prepare() {
    limit='' run_limited "$@"
    if ((status != 0)); then
        record_status "$1"
        exit 0
    fi
}

check_nextest() {
    local name=$1 report=$work/${1//\//-} variables=()
    selected "$name" || return 0
    if ! require nextest python; then
        skip "$name" "$reason"
        return
    fi
    shift
    while [[ $1 == [A-Z]*=* ]]; do variables+=("$1") && shift; done
    printf '[profile.default.junit]\npath = "%s"\nstore-success-output = true\n' "$report.xml" >"$report.toml"
    run_limited "$name" env "${variables[@]}" "$DEP_NEXTEST" nextest run --cargo-profile checked \
        --no-tests fail --tool-config-file "ucr:$report.toml" "$@"
    if [[ -e $report.xml ]]; then
        "$DEP_PYTHON" "$root/contrib/nextest-results" "$report.xml" "$stage" "$name" "$log" >"$report.tsv"
        cat "$report.tsv" >>"$results"
        if grep ^FAIL "$report.tsv" >>"$log"; then status=1; fi
    elif ((status == 0)); then
        echo "nextest wrote no report" >>"$log"
        status=1
    fi
    record_status "$name"
}

write_environment() { "$root/configure-env" "$@" >"$work/environment"; }

require() {
    local part variable
    prepare "configure-env $*" write_environment "$@"
    # shellcheck source=/dev/null
    source "$work/environment"
    for part; do
        variable=${part//-/_}
        variable=DEP_${variable^^}_MISSING
        reason="no $part: ${!variable-}"
        [[ -z ${!variable-} ]] || return 1
    done
}

use_workspace() {
    features=ucr-ucp/tokio
    if require verbs; then features+=,ucr-ucp/ib; fi
    crates=(--workspace --features "$features")
    workspace=(--profile checked "${crates[@]}")
}

# The programs that the tests start are the host's, so qemu must not follow them.
test_on_arm() {
    contrib/for-target aarch64 env -u QEMU_EXECVE cargo test --workspace \
        --features ucr-ucp/tokio,ucr-ucp/ib --profile "$@"
}

install_ucr() {
    [[ -n $given_prefix ]] || require verbs || true
    prefix=${given_prefix:-$target/test-prefix}
    [[ -n $given_prefix ]] || prepare install "$root/contrib/install" --profile checked "$prefix"
}

build_stand_in() { test/fake-cuda/build checked >"$work/stand-in"; }
