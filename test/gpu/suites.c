/* mpirun -n 2 suites CASE...: several cases share a launch because contexts are slow to make. */
#include "buffers.h"

Context primary;

static void play(const Case *it) {
    MUST(cuCtxSetCurrent(primary));
    it->run();
}

int main(int count, char **arguments) {
    const Case **chosen = choose_cases(arguments + 1);
    start_rows(&count, &arguments);
    primary = retain_primary(0);
    run_cases(chosen, (Suite){.seconds = ROW_SECONDS, .play = play, .is_quiet = rank > 0});
    return finish_rows();
}
