#!/usr/bin/env bash
# Runs UCR's tests: every stage in contrib/stages, or those named.
#
#   contrib/test_jenkins.sh [OPTION...] [STAGE...]
#
#   --full           the whole suites and counts; the default is the quick form that CI runs
#   --only PATTERN   only the checks whose STAGE/NAME matches this extended regular expression
#   --library ucx    run the MPI checks on UCX itself, as the baseline for UCR
#   --prefix PREFIX  test this installation, made by contrib/install, and do not build one
#
# Logs and junit.xml go to target/test-results. The exit status is 1 if anything failed.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
form=quick only=. library=ucr given_prefix='' in_background=false stages=()

usage_error() {
    echo "test_jenkins.sh: $1 (see --help)" >&2
    exit 2
}

# The cheapest stages come first.
list_stages() {
    { printf '%s\n' lint unit && basename -s .sh "$root"/contrib/stages/*.sh; } | awk '!seen[$0]++'
}

while (($#)); do
    case $1 in
    --only=* | --library=* | --prefix=*)
        set -- "${1%%=*}" "${1#*=}" "${@:2}"
        continue
        ;;
    --only | --library | --prefix) (($# > 1)) || usage_error "$1 needs a value" ;;&
    --only) only=$2 && shift ;;
    --library) library=${2,,} && shift ;;
    --prefix) given_prefix=$(realpath -m "$2") && shift ;;
    --full) form=full ;;
    -h | --help)
        sed -n '2,/^set /s/^# \?//p' "$0"
        echo "Stages: $(list_stages | xargs)"
        exit
        ;;
    -*) usage_error "unknown option $1" ;;
    *)
        [[ -f $root/contrib/stages/$1.sh ]] ||
            usage_error "unknown stage '$1'; the stages are: $(list_stages | xargs)"
        stages+=("$1")
        ;;
    esac
    shift
done
[[ $library == ucr || $library == ucx ]] || usage_error "--library takes ucr or ucx"
[[ -z $given_prefix || -x $given_prefix/bin/ucr ]] || usage_error "$given_prefix has no bin/ucr"

cd "$root"
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# shellcheck disable=SC2034 # for the stages
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ucr
logs=$target/test-results
results=$logs/results.tsv notes=$logs/notes.txt
rm -rf "$logs"
mkdir -p "$logs"
touch "$results" "$notes"
export CARGO_TERM_COLOR=never
if [[ $form == full ]]; then export UCR_TEST_FULL=1 NEXTEST_PROFILE=full; fi

# shellcheck source=contrib/harness.sh
source contrib/harness.sh

xml_text() {
    iconv -c -f UTF-8 -t UTF-8 | tr -d '\000-\010\013-\037' |
        sed 's/&/\&amp;/g; s/</\&lt;/g; s/>/\&gt;/g; s/"/\&quot;/g'
}

count() { grep -c "^$1" "$results" || true; }

write_junit() {
    local outcome class name time detail
    echo '<?xml version="1.0" encoding="UTF-8"?>'
    echo "<testsuite name=\"ucr\" tests=\"$(count .)\" failures=\"$(count FAIL)\" skipped=\"$(count skip)\">"
    xml_text <"$results" | while IFS=$'\t' read -r outcome class name time detail; do
        printf '<testcase classname="%s" name="%s" time="%s">' "$class" "$name" "$time"
        case $outcome in
        skip) printf '<skipped message="%s"/>' "$detail" ;;
        FAIL)
            printf '<failure message="%s">' "$detail"
            if [[ -f $detail ]]; then tail -n 200 "$detail" | xml_text; fi
            printf '</failure>'
            ;;
        esac
        echo '</testcase>'
    done
    echo '</testsuite>'
}

run_stage() {
    stage=$1
    echo "== $stage ($form)"
    began=$SECONDS
    work=$logs/$stage
    mkdir -p "$work"
    # Testing the subshell with `if` or `||` would turn off `set -e` inside it.
    set +e
    (
        set -e
        time_limit 600 1800
        # shellcheck source=/dev/null
        source "contrib/stages/$stage.sh"
    )
    code=$?
    set -e
    ((code != 130)) || exit 130
    ((code == 0)) || record FAIL stage 0 "contrib/stages/$stage.sh stopped with status $code"
    echo "== $stage took $((SECONDS - began)) s"
}

# Most tests leave a core idle much of the time. The stages that only compile get that time and no other,
# so that they do not disturb a test. Those that use their builds come last.
run_everything() {
    local name first=() background=() last=()
    for name in $(list_stages); do
        case $name in
        lint | prebuild) background+=("$name") ;;
        arm | docs | package) last+=("$name") ;;
        *) first+=("$name") ;;
        esac
    done
    set -m
    (
        set +m
        # With a trap it outlives its stage, which has a check to stop.
        trap 'exit 130' TERM
        in_background=true
        for name in "${background[@]}"; do run_stage "$name"; done
    ) </dev/null &
    background_job=$!
    set +m
    trap 'stop_group "$background_job"' EXIT
    for name in "${first[@]}"; do run_stage "$name"; done
    wait "$background_job" || record FAIL background 0 "${background[*]} stopped with status $?"
    trap - EXIT
    for name in "${last[@]}"; do run_stage "$name"; done
}

((${#stages[@]})) || run_everything
for name in "${stages[@]}"; do run_stage "$name"; done
[[ -s $results ]] || record FAIL selection 0 "no check matches '$only'"

write_junit >"$logs/junit.xml"
echo "== summary"
cat "$notes"
for outcome in skip FAIL; do
    awk -F '\t' -v outcome=$outcome '$1 == outcome { print $1 " " $2 "/" $3 ": " $5 }' "$results"
done
echo "$(count ok) passed, $(count FAIL) failed, $(count skip) skipped"
(($(count FAIL) == 0))
