// Runs the two ranks in docs/device-api.md on the stand-in driver. Each plays its kernel itself.
#include <cassert>
#include <cstdlib>
#include <string>
#include <sys/wait.h>
#include <unistd.h>

#include "../groups/emulation.h"
#include "device-api-1.c++"

static void cudaStreamSynchronize(int) {}

int main() {
    std::string place = "127.77." + std::to_string(getpid() % 250) + ".2:27000";
    const char *address = place.c_str();
    int rank = fork() == 0, status;
    setenv("RANK", rank ? "1" : "0", 1);
    setenv("WORLD_SIZE", "2", 1);
    setenv("JOB_SECRET", "known to this test alone", 1);
    setenv("FAKE_CUDA_HOST_KERNELS", "1", 1);
    become_block(0, 1);
    ucr_group_h group;
    ucr_window_h window;
    ucr_communicator_h communicator;
    ucr_device_window_t window_handle;
    ucr_device_communicator_t handle;

#include "device-api-2.c++"

    assert(ucr_communicator_check(communicator) == UCR_OK);
    assert(*ucr::Window(window_handle).local<int>(1024) == 1 - rank);
    assert(ucr_group_barrier(group) == UCR_OK);
    assert(rank == 1 || (wait(&status) > 0 && status == 0));
}
