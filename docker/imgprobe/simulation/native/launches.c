/* A launch is checked as the real one is, and recorded. The kernel does not run. */
#include "simulator.h"

#define SIZE "%u x %u x %u"
#define SIDES(size) (size).x, (size).y, (size).z

static bool fits(Dim size, int first_attribute) {
    const int *most = &gpu()->attributes[first_attribute];
    return size.x && size.y && size.z && size.x <= (unsigned)most[0] && size.y <= (unsigned)most[1] &&
           size.z <= (unsigned)most[2];
}

static bool same(Dim one, Dim other) { return one.x == other.x && one.y == other.y && one.z == other.z; }

static int check_block(const Kernel *kernel, Dim block) {
    const Needs *needs = kernel->needs;
    int most = gpu()->attributes[MAX_THREADS_PER_BLOCK];
    if (!fits(block, MAX_BLOCK_X) || volume(block) > (unsigned)most) {
        return kernel_fault(kernel, "threads", INVALID_VALUE,
                            "Its block is " SIZE " threads, and the limit is %d in all.", SIDES(block), most);
    }
    if (needs->max_threads && volume(block) > (unsigned)needs->max_threads) {
        return kernel_fault(kernel, "launch-bounds", INVALID_VALUE,
                            "Its block is " SIZE " threads, and it was compiled for at most %d.", SIDES(block),
                            needs->max_threads);
    }
    if (volume(needs->block) && !same(block, needs->block)) {
        return kernel_fault(kernel, "launch-bounds", INVALID_VALUE,
                            "Its block is " SIZE " threads, and it was compiled for exactly " SIZE ".", SIDES(block),
                            SIDES(needs->block));
    }
    most = threads_that_registers_allow(kernel);
    if (volume(block) <= (unsigned)most) return SUCCESS;
    return kernel_fault(kernel, "registers", OUT_OF_RESOURCES,
                        "Its block is " SIZE " threads, and with %d registers each the limit is %d in all.",
                        SIDES(block), needs->registers, most);
}

static int check_cluster(const Kernel *kernel, Launch launch) {
    Dim required = required_cluster(kernel), grid = launch.grid;
    Dim cluster = volume(launch.cluster) ? launch.cluster : required;
    if (!volume(cluster)) {
        if (!kernel->needs_cluster && !kernel->needs->needs_cluster) return SUCCESS;
        return kernel_fault(kernel, "cluster", INVALID_CLUSTER_SIZE, "It needs a cluster size, and was given none.");
    }
    if (volume(required) && !same(cluster, required)) {
        return kernel_fault(kernel, "cluster", INVALID_CLUSTER_SIZE,
                            "Its cluster is " SIZE " blocks, and it requires " SIZE ".", SIDES(cluster),
                            SIDES(required));
    }
    int most = largest_cluster(kernel, launch.cluster_mode);
    if (volume(cluster) > (unsigned)most) {
        return kernel_fault(kernel, "cluster", INVALID_CLUSTER_SIZE,
                            "Its cluster is " SIZE " blocks, and the limit is %d in all.", SIDES(cluster), most);
    }
    if (kernel->needs->grid_counts_clusters || !(grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z)) {
        return SUCCESS;
    }
    return kernel_fault(kernel, "grid", INVALID_CLUSTER_SIZE,
                        "Its grid is " SIZE " blocks, which its cluster of " SIZE " does not divide.", SIDES(grid),
                        SIDES(cluster));
}

static int check_launch(const Kernel *kernel, Launch launch) {
    /* A block of one thread stands for the size that the kernel requires, as with __block_size__ and cuTile. */
    if (volume(launch.block) == 1 && volume(kernel->needs->block)) launch.block = kernel->needs->block;
    int error = check_block(kernel, launch.block);
    if (error) return error;
    if (!fits(launch.grid, MAX_GRID_X)) {
        return kernel_fault(kernel, "grid", INVALID_VALUE, "Its grid is " SIZE " blocks.", SIDES(launch.grid));
    }
    int limit = dynamic_shared_limit(kernel, launch.shared_mode);
    if (launch.shared > (size_t)limit) return too_much_shared(kernel, launch.shared, limit);
    if (launch.is_cooperative) {
        limit = resident_blocks(kernel, volume(launch.block), launch.shared) * gpu()->attributes[MULTIPROCESSORS];
        if (volume(launch.grid) > (unsigned)limit) {
            return kernel_fault(kernel, "cooperative", COOPERATIVE_LAUNCH_TOO_LARGE,
                                "Its grid is " SIZE " blocks, and at most %d fit.", SIDES(launch.grid), limit);
        }
    }
    return check_cluster(kernel, launch);
}

/* A kernel may be empty, or only print, on purpose. One of CUTLASS's is not, nor one that is large for another GPU. */
static bool has_lost_its_body(const Kernel *kernel) {
    enum { LARGE = 2048 };
    Body body = kernel->needs->body;
    if (body == WORKS || body == ONLY_ABORTS) return body == ONLY_ABORTS;
    if (!strncmp(kernel->name, "_ZN7cutlass", strlen("_ZN7cutlass"))) return true;
    return kernel->module->image && largest_code_of(kernel->module->image, kernel->name) >= LARGE;
}

static int launch_kernel(const void *handle, Launch launch) {
    Kernel *kernel;
    bool runs_now;
    int error = find_kernel(handle, &kernel);
    if (!error) error = check_launch(kernel, launch);
    if (!error) error = enqueue(launch.stream, &runs_now);
    if (error) return error;
    if (!kernel->launched) record("kernel", "%s\t%s", kernel->name, kernel->module->library);
    if (!kernel->launched && has_lost_its_body(kernel)) kernel_fault(kernel, "trap", SUCCESS, "%s", "");
    kernel->launched = true;
    if (!kernel->escaped_capture && escapes_capture(launch.stream)) {
        kernel->escaped_capture = true;
        kernel_fault(kernel, "left-out-of-graph", SUCCESS, "%s", "");
    }
    note_uncomputed_work();
    return SUCCESS;
}

/* cuBLAS and cuDNN choose their own kernels, so only the stream can refuse the work. */
bool launch_in_library(const char *name, const char *library, bool *recorded, Stream *stream) {
    bool runs_now;
    if (enqueue(stream, &runs_now)) return false;
    if (!*recorded) record("library-call", "%s\t%s", name, library);
    *recorded = true;
    note_uncomputed_work();
    return true;
}

typedef struct {
    int id, padding;
    union {
        int number;
        Dim size;
        char whole[64];
    };
} LaunchAttribute;

/* This is both cudaLaunchConfig_t and CUlaunchConfig, but for the width of the shared memory's size. */
typedef struct {
    Dim grid, block;
    size_t shared;
    Stream *stream;
    const LaunchAttribute *attributes;
    unsigned count;
} Configuration;

Launch read_configuration(const void *configuration, bool is_drivers) {
    enum { COOPERATIVE = 2, CLUSTER = 4, CLUSTER_MODE = 17, SHARED_MODE = 18 };
    const Configuration *given = configuration;
    Launch launch = {given->grid, given->block, is_drivers ? (unsigned)given->shared : given->shared,
                     .stream = given->stream};
    for (unsigned index = 0; index < given->count; index++) {
        const LaunchAttribute *attribute = &given->attributes[index];
        switch (attribute->id) {
        case COOPERATIVE: launch.is_cooperative = attribute->number; break;
        case CLUSTER: launch.cluster = attribute->size; break;
        case CLUSTER_MODE: launch.cluster_mode = attribute->number; break;
        case SHARED_MODE: launch.shared_mode = attribute->number; break;
        }
    }
    return launch;
}

/* The runtime */

/* Launches nest when an argument of one is computed by another. */
static __thread Launch pushed[8];
static __thread unsigned pushed_count;

API int __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, Stream *stream) {
    pushed[pushed_count++ % 8] = (Launch){grid, block, shared, .stream = stream};
    return SUCCESS;
}

API int __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, Stream **stream) {
    Launch launch = pushed[--pushed_count % 8];
    *grid = launch.grid;
    *block = launch.block;
    *shared = launch.shared;
    *stream = launch.stream;
    return SUCCESS;
}

API int cudaLaunchKernel(const void *kernel, Dim grid, Dim block, UNUSED void **values, size_t shared, Stream *stream) {
    return runtime_result(launch_kernel(kernel, (Launch){grid, block, shared, .stream = stream}));
}
ALIAS(__cudaLaunchKernel, cudaLaunchKernel);

API int cudaLaunchCooperativeKernel(const void *kernel, Dim grid, Dim block, UNUSED void **values, size_t shared,
                                    Stream *stream) {
    return runtime_result(launch_kernel(kernel, (Launch){grid, block, shared, stream, .is_cooperative = true}));
}

API int cudaLaunchKernelExC(const Configuration *configuration, const void *kernel) {
    return runtime_result(launch_kernel(kernel, read_configuration(configuration, false)));
}

/* The driver */

API int cuLaunchKernel(const void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared, Stream *stream) {
    Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, .stream = stream};
    return returned_directly(launch_kernel(kernel, launch));
}

API int cuLaunchCooperativeKernel(const void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                  Stream *stream) {
    Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, stream, .is_cooperative = true};
    return returned_directly(launch_kernel(kernel, launch));
}

API int cuLaunchKernelEx(const Configuration *configuration, const void *kernel) {
    return returned_directly(launch_kernel(kernel, read_configuration(configuration, true)));
}
