# shellcheck shell=bash

# await COMMAND...: repeats it for up to a minute, until it succeeds. Only its last output is shown, and only if it fails.
await() {
    local deadline=$((SECONDS + 60)) output
    until output=$("$@" 2>&1); do
        if ((SECONDS >= deadline)); then
            printf '%s\n' "$output" "still failing after a minute: $*"
            return 1
        fi
        sleep 0.1
    done
}
