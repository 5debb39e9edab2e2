# shellcheck shell=bash disable=SC2154
# UCR takes the place of any copy of UCX, as in the real wheels of NIXL and ucxx, and leaves other
# programs as they are.
time_limit 900 900

if [[ $library == ucx ]]; then
    skip all "it tests how UCR is loaded"
    return
fi
install_ucr
tests=test/loading

for name in plain fork address thread leak profiled static-tls malloc-wrapper; do
    limit=60 check bystanders/$name $tests/bystanders "$prefix" $name
done
if require valgrind; then
    limit=120 check bystanders/valgrind $tests/bystanders "$prefix" valgrind
    limit=120 check bystanders/many-libraries $tests/many-libraries "$prefix"
else
    skip bystanders/valgrind "$reason"
    skip bystanders/many-libraries "$reason"
fi

if ! require wheels iproute2; then
    skip copies "$reason"
    skip wheels "$reason"
    return
fi
for name in any-name by-search by-cache by-origin rpath runpath library-path inherited-rpath \
    from-a-deep-library new-namespace linked preloaded embedded-is-reported; do
    limit=60 check copies/$name $tests/copies "$prefix" \
        "$DEP_WHEELS"/lib/python3*/site-packages/nixl_cu12.libs $name
done

python=("$prefix/bin/ucr" run "$DEP_WHEELS/bin/python" -B)
# wheel NAME VARIABLE...
wheel() { "$tests/isolated" "${@:2}" "${python[@]}" "$tests/wheels.py" "$1" "$prefix"; }
# pages VARIABLE...
pages() { "$tests/isolated" "$@" "${python[@]}" "$tests/pages.py" --count 3000 --page 4096 --rounds 2; }
for transport in shm tcp; do
    limit=120 check wheels/$transport/nixl wheel nixl UCX_TLS=$transport,self
    limit=120 check wheels/$transport/nixl-deepbind wheel nixl UCX_TLS=$transport,self NIXL_UCX_DEEPBIND=1
    limit=120 check wheels/$transport/nixl-pages pages UCX_TLS=$transport,self
    limit=120 check wheels/$transport/nixl-pages-sgl pages UCX_TLS=$transport,self NIXL_UCX_SGL_ENABLE=1
    limit=120 check wheels/$transport/ucxx wheel ucxx UCX_TLS=$transport,self
done
