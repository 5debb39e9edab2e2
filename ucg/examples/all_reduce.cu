/*
 * Sums a vector over the GPUs of a job, from inside a kernel.
 *
 *   nvcc -arch=native -o all_reduce all_reduce.cu -I PREFIX/include -L PREFIX/lib/ucr -lucp \
 *       -Xlinker -rpath,PREFIX/lib/ucr
 *   export JOB_SECRET=$(openssl rand -hex 16)
 *   mpirun -n 2 -x JOB_SECRET ./all_reduce localhost:7000       # or srun, or torchrun --no-python
 */
#include <cstdio>
#include <cstdlib>
#include <ucr_group.h>
#include <vector>

#include "all_reduce.cuh"

const unsigned BLOCKS = 16, THREADS = 512;
const size_t COUNT = 1 << 20;

__global__ void sum(ucr::Communicator communicator, ucr::Window data, ucr::Window scratch) {
    all_reduce(communicator, data, scratch, COUNT);
}

static void require(bool condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "%s\n", failure);
    exit(1);
}

static void must(ucr_result_t result) { require(result == UCR_OK, ucr_last_error()); }
static void must(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

int main(int argc, char **argv) {
    require(argc == 2 && getenv("JOB_SECRET"),
            "usage: JOB_SECRET=... all_reduce HOST_OF_RANK_0:PORT");
    ucr_group_h group;
    must(ucr_group_create_from_launcher(NULL, argv[1], getenv("JOB_SECRET"), &group));
    int rank = ucr_group_rank(group), ranks = ucr_group_size(group), devices;
    must(cudaGetDeviceCount(&devices));
    must(cudaSetDevice(rank % devices));

    ucr_window_h data, scratch;
    ucr_communicator_h communicator;
    ucr_requirements_t requirements = UCR_REQUIREMENTS_INIT;
    requirements.channels = BLOCKS;
    must(ucr_window_create(group, COUNT * sizeof(float), UCR_MEMORY_GPU, &data));
    must(ucr_window_create(group, (COUNT + BLOCKS * ranks) * sizeof(float), UCR_MEMORY_GPU,
                           &scratch));
    must(ucr_device_communicator_create(group, &requirements, &communicator));

    void *own;
    ucr_device_window_t data_handle, scratch_handle;
    ucr_device_communicator_t handle;
    must(ucr_window_pointer(data, rank, &own));
    must(ucr_window_on_device(data, &data_handle));
    must(ucr_window_on_device(scratch, &scratch_handle));
    must(ucr_communicator_on_device(communicator, &handle));

    std::vector<float> numbers(COUNT);
    for (size_t i = 0; i < COUNT; i++) numbers[i] = i % 1000 + rank;
    must(cudaMemcpy(own, numbers.data(), COUNT * sizeof(float), cudaMemcpyDefault));
    sum<<<BLOCKS, THREADS>>>(handle, data_handle, scratch_handle);
    must(cudaGetLastError());
    must(cudaStreamSynchronize(0));
    must(ucr_communicator_check(communicator));
    must(cudaMemcpy(numbers.data(), own, COUNT * sizeof(float), cudaMemcpyDefault));
    for (size_t i = 0; i < COUNT; i++)
        require(numbers[i] == i % 1000 * ranks + ranks * (ranks - 1) / 2, "a sum is wrong");
    printf("rank %d of %d has %zu right sums\n", rank, ranks, COUNT);

    ucr_communicator_destroy(communicator);
    ucr_window_destroy(scratch);
    ucr_window_destroy(data);
    ucr_group_destroy(group);
}
