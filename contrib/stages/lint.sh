# shellcheck shell=bash disable=SC2154
# Formatters and static checks for each language, with warnings as errors. C is checked where it
# is built, with -Wall -Wextra -Werror.
# In a whole run it gets only the time that the tests leave.
time_limit 2700 10800

# sources EXTENSION INTERPRETER: the files with that extension, or whose first line names it.
sources() {
    find . -type d \( -name .git -o -name target -o -path "./${target#"$root"/}" \) -prune -o \
        -type f \( -name "*.$1" -o \
        \( -perm -u+x -o -path './.ci/*' \) -exec sed -n "1{/^#!.*$2/Q0};Q1" {} \; \) -print
}

use_workspace
if cargo fmt --version >/dev/null 2>&1; then
    check rustfmt cargo fmt --all --check
else
    skip rustfmt "install it with: rustup component add rustfmt"
fi
if cargo clippy --version >/dev/null 2>&1; then
    check clippy cargo clippy --workspace --all-targets --features "$features" -- -D warnings
else
    skip clippy "install it with: rustup component add clippy"
fi
# An application chooses the CUDA version of its own cudarc. These are the ends of the range.
for version in cuda-12000 cuda-13040; do
    check $version cargo check -p ucr-ucp --no-default-features --features $version
done
without_cuda() {
    cargo clippy -p ucr-ucp --no-default-features --features tokio --all-targets -- -D warnings
    cargo tree -p ucr-ucp --no-default-features >"$work/tree"
    ! grep cuda "$work/tree"
}
check without-cuda without_cuda
# The C library and the Rust one are both called ucp, so their pages would collide.
check rustdoc env RUSTDOCFLAGS='-D warnings' \
    cargo doc --workspace --exclude ucr-ucx --no-deps --features "$features"

if require shell-lint; then
    mapfile -t scripts < <(sources sh 'sh\b')
    check shellcheck "$DEP_SHELL_LINT" --external-sources "${scripts[@]}"
else
    skip shellcheck "$reason"
fi

if require python-lint; then
    mapfile -t python < <(sources py python)
    mapfile -t typed < <(printf '%s\n' "${python[@]}" | grep -vE '^\./test/|/tests/')
    check import-cycles/cuda "$DEP_PYTHON_LINT/bin/python" contrib/import-cycles transports/cuda/src
    check import-cycles/ucp "$DEP_PYTHON_LINT/bin/python" contrib/import-cycles ucp/src --top-level
    check import-cycles/ib "$DEP_PYTHON_LINT/bin/python" contrib/import-cycles transports/ib/src --top-level
    check import-cycles/ucc "$DEP_PYTHON_LINT/bin/python" contrib/import-cycles bindings/ucc/src
    check ruff "$DEP_PYTHON_LINT/bin/ruff" check --no-cache --line-length 100 \
        --select E,F,W,B,I,UP "${python[@]}"
    check mypy "$DEP_PYTHON_LINT/bin/mypy" --strict --scripts-are-modules \
        --cache-dir "$target/mypy" "${typed[@]}"
else
    skip import-cycles "$reason"
    skip ruff "$reason"
    skip mypy "$reason"
fi
