/* NCCL's collectives, between the processes of one machine.

   A message is a file, so sending never blocks. A group sends all that it has and then receives. Unlike the real
   library, receiving blocks the calling thread. A message of more than LARGEST_COPY is sent empty and reads as zeros. */
#include "reductions.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
enum { EVERY_RANK = -1, NO_COLOR = -1, LONGEST_WAIT_SECONDS = 600, MAX_SCALED_SUMS = 64 };

/* Sends and collectives are matched separately, each in the order of the calls. */
typedef enum { COLLECTIVE, POINT_TO_POINT } Channel;

typedef struct {
    uint64_t sent[2], received[2];
} Peer;

typedef struct {
    uint64_t id, splits;
    int count, rank, device;
    volatile bool aborted;
    Peer peers[];
} Communicator;

typedef struct {
    uint64_t id;
    char unused[120];
} UniqueId;

/* Every call is of this form: send to some ranks, receive from some, and either reduce or lay side by side. */
typedef struct {
    Communicator *communicator;
    Channel channel;
    const char *source; /* NULL if this rank sends nothing. */
    char *target;       /* NULL if it receives nothing. */
    size_t count;
    DataType type;
    int to, from;
    bool scatters, gathers, reduces;
    Reduction reduction;
} Exchange;

static __thread Exchange *pending;
static __thread size_t pending_count;
static __thread int group_depth;
static double sum_factors[MAX_SCALED_SUMS];

static void message_path(char *path, const Communicator *communicator, Channel channel, int from, int to,
                         uint64_t number) {
    snprintf(path, PATH_MAX, "%s/messages/%" PRIx64 "-%d-%d-%d-%" PRIu64, scratch_folder(), communicator->id, channel,
             from, to, number);
}

static int give_up(const char *what) {
    record("not-simulated", "%s\t", what);
    return NCCL_SYSTEM_ERROR;
}

static int send_message(Communicator *communicator, Channel channel, int to, const void *data, size_t size) {
    char path[PATH_MAX], unfinished[PATH_MAX + 8];
    message_path(path, communicator, channel, communicator->rank, to, communicator->peers[to].sent[channel]++);
    snprintf(unfinished, sizeof unfinished, "%s.part", path);
    FILE *file = fopen(unfinished, "wbe");
    bool written = file && (size > LARGEST_COPY || fwrite(data, 1, size, file) == size);
    if (file && fclose(file)) written = false;
    return written && !rename(unfinished, path) ? SUCCESS : give_up("a collective for which there was no disk space");
}

static int receive_message(Communicator *communicator, Channel channel, int from, void *data, size_t size) {
    char path[PATH_MAX];
    message_path(path, communicator, channel, from, communicator->rank, communicator->peers[from].received[channel]++);
    time_t deadline = time(NULL) + LONGEST_WAIT_SECONDS;
    FILE *file;
    for (int pause = 50; !(file = fopen(path, "rbe")); pause = pause < 5000 ? pause * 2 : pause) {
        if (communicator->aborted) return NCCL_SYSTEM_ERROR;
        if (time(NULL) > deadline) return give_up("a collective that another rank did not join within ten minutes");
        usleep(pause);
    }
    size_t length = size > LARGEST_COPY ? 0 : fread(data, 1, size, file);
    fclose(file);
    unlink(path);
    if (length < size) {
        clear_memory((char *)data + length, size - length);
        note_uncomputed_work();
    }
    return SUCCESS;
}

static int send_all(const Exchange *exchange) {
    size_t size = exchange->count * size_of(exchange->type);
    int error = SUCCESS;
    for (int rank = 0; exchange->source && rank < exchange->communicator->count && !error; rank++) {
        if (exchange->to != EVERY_RANK && exchange->to != rank) continue;
        const char *data = exchange->source + (exchange->scatters ? rank * size : 0);
        error = send_message(exchange->communicator, exchange->channel, rank, data, size);
    }
    return error;
}

static int receive_all(const Exchange *exchange) {
    if (!exchange->target) return SUCCESS;
    Communicator *communicator = exchange->communicator;
    size_t size = exchange->count * size_of(exchange->type);
    char *part = exchange->reduces && size <= LARGEST_COPY ? malloc(size) : NULL;
    int error = SUCCESS;
    for (int rank = 0; rank < communicator->count && !error; rank++) {
        if (exchange->from != EVERY_RANK && exchange->from != rank) continue;
        char *data = part && rank ? part : exchange->target + (exchange->gathers ? rank * size : 0);
        error = receive_message(communicator, exchange->channel, rank, data, size);
        if (data == part) reduce(exchange->target, part, exchange->count, exchange->type, exchange->reduction);
    }
    if (part && exchange->reduction >= AVERAGE) {
        bool is_average = exchange->reduction == AVERAGE;
        double factor = is_average ? 1.0 / communicator->count : sum_factors[exchange->reduction - FIRST_SCALED_SUM];
        scale(exchange->target, exchange->count, exchange->type, factor);
    }
    free(part);
    return error;
}

static int finish_pending(void) {
    int error = SUCCESS;
    for (size_t index = 0; index < pending_count && !error; index++) error = send_all(&pending[index]);
    for (size_t index = 0; index < pending_count && !error; index++) error = receive_all(&pending[index]);
    pending_count = 0;
    return error;
}

static int submit(Exchange exchange, Stream *stream) {
    int count = exchange.communicator->count;
    if (exchange.type >= TYPE_COUNT || exchange.to >= count || exchange.from >= count) return NCCL_INVALID_ARGUMENT;
    bool runs_now;
    if (enqueue(stream, &runs_now)) return NCCL_CUDA_ERROR;
    if (!runs_now || !exchange.count) return SUCCESS;
    pending = realloc(pending, (pending_count + 1) * sizeof *pending);
    pending[pending_count++] = exchange;
    return group_depth ? SUCCESS : finish_pending();
}

API int ncclGroupStart(void) {
    group_depth++;
    return SUCCESS;
}

API int ncclGroupEnd(void) {
    if (!group_depth) return NCCL_INVALID_USAGE;
    return --group_depth ? SUCCESS : finish_pending();
}

/* Communicators */

static Communicator *new_communicator(uint64_t id, int count, int rank, int device) {
    Communicator *communicator = calloc(1, sizeof *communicator + count * sizeof(Peer));
    communicator->id = id;
    communicator->count = count;
    communicator->rank = rank;
    communicator->device = device;
    return communicator;
}

API int ncclGetUniqueId(UniqueId *unique) {
    *unique = (UniqueId){0};
    return getrandom(&unique->id, sizeof unique->id, 0) == sizeof unique->id ? SUCCESS : NCCL_SYSTEM_ERROR;
}

API int ncclCommInitRank(Communicator **communicator, int count, UniqueId unique, int rank) {
    if (rank < 0 || rank >= count) return NCCL_INVALID_ARGUMENT;
    *communicator = new_communicator(unique.id, count, rank, current_device);
    return SUCCESS;
}
ALIAS(ncclCommInitRankConfig, ncclCommInitRank);

API int ncclCommInitRankScalable(Communicator **communicator, int count, int rank, UNUSED int id_count, UniqueId *ids) {
    return ncclCommInitRank(communicator, count, ids[0], rank);
}

API int ncclCommInitAll(Communicator **communicators, int count, const int *devices) {
    UniqueId unique;
    int error = ncclGetUniqueId(&unique);
    for (int rank = 0; rank < count; rank++) {
        communicators[rank] = new_communicator(unique.id, count, rank, devices ? devices[rank] : rank);
    }
    return error;
}

API int ncclCommSplit(Communicator *parent, int color, int key, Communicator **child) {
    struct {
        int color, key;
    } own = {color, key}, all[parent->count];
    Exchange exchange = {parent, COLLECTIVE, (char *)&own, (char *)all, 2, I32, EVERY_RANK, EVERY_RANK, .gathers = true};
    int error = send_all(&exchange);
    if (!error) error = receive_all(&exchange);
    parent->splits++;
    *child = NULL;
    if (error || color == NO_COLOR) return error;
    int count = 0, rank = 0;
    for (int other = 0; other < parent->count; other++) {
        if (all[other].color != color) continue;
        count++;
        rank += all[other].key < key || (all[other].key == key && other < parent->rank);
    }
    const uint64_t mixer = 0x9e3779b97f4a7c15;
    *child = new_communicator((parent->id * mixer + parent->splits) * mixer + color, count, rank, parent->device);
    return SUCCESS;
}

API int ncclCommAbort(Communicator *communicator) {
    if (communicator) communicator->aborted = true;
    return SUCCESS;
}

API int ncclCommCount(const Communicator *communicator, int *count) {
    *count = communicator->count;
    return SUCCESS;
}

API int ncclCommUserRank(const Communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return SUCCESS;
}

API int ncclCommCuDevice(const Communicator *communicator, int *device) {
    *device = communicator->device;
    return SUCCESS;
}

API int ncclCommGetAsyncError(UNUSED const Communicator *communicator, int *error) {
    *error = SUCCESS;
    return SUCCESS;
}

API int ncclCommRegister(UNUSED Communicator *communicator, void *buffer, UNUSED size_t size, void **handle) {
    *handle = buffer;
    return SUCCESS;
}

API int ncclMemAlloc(void **pointer, size_t size) { return allocate_on_device(pointer, size) ? NCCL_CUDA_ERROR : SUCCESS; }

API int ncclMemFree(void *pointer) { return release(pointer) ? NCCL_CUDA_ERROR : SUCCESS; }

/* Every rank is taken to give the same factor, as FSDP's do. */
API int ncclRedOpCreatePreMulSum(Reduction *reduction, const void *factor, DataType type) {
    static unsigned made;
    unsigned slot = __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED) % MAX_SCALED_SUMS;
    sum_factors[slot] = read_number(factor, 0, type);
    *reduction = FIRST_SCALED_SUM + slot;
    return SUCCESS;
}

/* Collectives */

static Exchange among_all(Communicator *communicator, const void *source, void *target, size_t count, DataType type) {
    return (Exchange){communicator, COLLECTIVE, source, target, count, type, .to = EVERY_RANK, .from = EVERY_RANK};
}

static Exchange reducing(Exchange exchange, Reduction reduction) {
    exchange.reduces = true;
    exchange.reduction = reduction;
    return exchange;
}

static Exchange to_root(Exchange exchange, int root) {
    exchange.to = root;
    if (exchange.communicator->rank != root) exchange.target = NULL;
    return exchange;
}

static Exchange from_root(Exchange exchange, int root) {
    exchange.from = root;
    if (exchange.communicator->rank != root) exchange.source = NULL;
    return exchange;
}

API int ncclAllReduce(const void *source, void *target, size_t count, DataType type, Reduction reduction,
                      Communicator *communicator, Stream *stream) {
    return submit(reducing(among_all(communicator, source, target, count, type), reduction), stream);
}

API int ncclReduce(const void *source, void *target, size_t count, DataType type, Reduction reduction, int root,
                   Communicator *communicator, Stream *stream) {
    return submit(to_root(reducing(among_all(communicator, source, target, count, type), reduction), root), stream);
}

API int ncclReduceScatter(const void *source, void *target, size_t count, DataType type, Reduction reduction,
                          Communicator *communicator, Stream *stream) {
    Exchange exchange = reducing(among_all(communicator, source, target, count, type), reduction);
    exchange.scatters = true;
    return submit(exchange, stream);
}

API int ncclAllGather(const void *source, void *target, size_t count, DataType type, Communicator *communicator,
                      Stream *stream) {
    Exchange exchange = among_all(communicator, source, target, count, type);
    exchange.gathers = true;
    return submit(exchange, stream);
}

API int ncclAlltoAll(const void *source, void *target, size_t count, DataType type, Communicator *communicator,
                     Stream *stream) {
    Exchange exchange = among_all(communicator, source, target, count, type);
    exchange.scatters = exchange.gathers = true;
    return submit(exchange, stream);
}

API int ncclGather(const void *source, void *target, size_t count, DataType type, int root, Communicator *communicator,
                   Stream *stream) {
    Exchange exchange = to_root(among_all(communicator, source, target, count, type), root);
    exchange.gathers = true;
    return submit(exchange, stream);
}

API int ncclScatter(const void *source, void *target, size_t count, DataType type, int root, Communicator *communicator,
                    Stream *stream) {
    Exchange exchange = from_root(among_all(communicator, source, target, count, type), root);
    exchange.scatters = true;
    return submit(exchange, stream);
}

API int ncclBroadcast(const void *source, void *target, size_t count, DataType type, int root,
                      Communicator *communicator, Stream *stream) {
    return submit(from_root(among_all(communicator, source, target, count, type), root), stream);
}

API int ncclBcast(void *buffer, size_t count, DataType type, int root, Communicator *communicator, Stream *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

API int ncclSend(const void *source, size_t count, DataType type, int peer, Communicator *communicator, Stream *stream) {
    return submit((Exchange){communicator, POINT_TO_POINT, source, NULL, count, type, .to = peer}, stream);
}

API int ncclRecv(void *target, size_t count, DataType type, int peer, Communicator *communicator, Stream *stream) {
    return submit((Exchange){communicator, POINT_TO_POINT, NULL, target, count, type, .from = peer}, stream);
}
