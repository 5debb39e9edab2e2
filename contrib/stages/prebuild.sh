# shellcheck shell=bash disable=SC2154
# Downloads and builds that later stages need. A whole run does them in the background, and a stage that
# is run alone does its own.
time_limit 2700 10800

for part in nvrtc mpi4py-tests wheels mpich mpich-tests dask; do
    if selected $part; then require $part || true; fi
done

# The manual's snippets install the release build.
if selected release; then require verbs || true; fi
check release contrib/install "$work/release"

if selected packages && require verbs wheel-tools target-x86-64; then
    check packages contrib/package "$work/packages"
fi

# The full form tests the checked profile, whose lock the stages in the foreground need.
if ! full && selected arm && require verbs wheel-tools target-aarch64; then
    check arm/tests test_on_arm emulated --no-run --lib --test protocols
    check arm/packages contrib/package --arch aarch64 --profile emulated "$work/arm"
fi
