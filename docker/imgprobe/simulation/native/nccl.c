/* NCCL's collectives, between the processes of one machine.

   A message is a file, so sending never blocks. A group sends all that it has and then receives. Unlike the real
   library, receiving blocks the calling thread. A message begins with a byte that says how real its values are. Large
   ones that are made up are left out, and read as zeros.

   Ranks compare their calls without waiting: the first to make one leaves its description, as a symbolic link. */
#include "reductions.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
enum { EVERY_RANK = -1, NO_COLOR = -1, LONGEST_WAIT_SECONDS = 600, MAX_SCALED_SUMS = 64, NOTE_SIZE = 400 };

/* Sends and collectives are matched separately, each in the order of the calls. */
typedef enum { COLLECTIVE, POINT_TO_POINT } Channel;

typedef struct {
    uint64_t sent[2], received[2], sends, receives;
} Peer;

typedef struct {
    uint64_t id, splits, collectives;
    int count, rank, device;
    volatile bool aborted;
    bool has_mismatch;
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
    const char *name;
    int origin;
} Exchange;

static __thread Exchange *pending;
static __thread size_t pending_count;
static __thread int group_depth;
static double sum_factors[MAX_SCALED_SUMS];
static char last_error[NOTE_SIZE];

static void message_path(char *path, const Communicator *communicator, Channel channel, int from, int to,
                         uint64_t number) {
    snprintf(path, PATH_MAX, "%s/messages/%" PRIx64 "-%d-%d-%d-%" PRIu64, scratch_folder(), communicator->id, channel,
             from, to, number);
}

static int give_up(const char *what) {
    record("not-simulated", "%s\t", what);
    return NCCL_SYSTEM_ERROR;
}

/* Leaves a note for the communicator's other ranks. If one of them was first, this returns false and gives theirs. */
static bool is_first_note(const Communicator *communicator, const char *subject, const char *own, char *theirs) {
    char path[PATH_MAX + NOTE_SIZE];
    snprintf(path, sizeof path, "%s/messages/%" PRIx64 "-%s", scratch_folder(), communicator->id, subject);
    if (own && (!symlink(own, path) || errno != EEXIST)) return true;
    ssize_t length = readlink(path, theirs, NOTE_SIZE - 1);
    if (length >= 0) theirs[length] = '\0';
    return length < 0;
}

/* The other ranks get the same error, as soon as they wait for a message. */
static int break_communicator(const Communicator *communicator, const char *why) {
    if (is_first_note(communicator, "broken", why, last_error)) snprintf(last_error, sizeof last_error, "%s", why);
    return NCCL_INVALID_USAGE;
}

API const char *ncclGetLastError(void) { return last_error; }

static int send_message(Communicator *communicator, Channel channel, int to, const void *data, size_t size,
                        int origin) {
    char path[PATH_MAX], unfinished[PATH_MAX + 8];
    message_path(path, communicator, channel, communicator->rank, to, communicator->peers[to].sent[channel]++);
    snprintf(unfinished, sizeof unfinished, "%s.part", path);
    FILE *file = fopen(unfinished, "wbe");
    bool written = file && fputc(origin, file) != EOF && (origin == NOT_SENT || fwrite(data, 1, size, file) == size);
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
        if (pause >= 5000 && !is_first_note(communicator, "broken", NULL, last_error)) return NCCL_INVALID_USAGE;
        if (time(NULL) > deadline) return give_up("a collective that another rank did not join within ten minutes");
        usleep(pause);
    }
    int origin = fgetc(file);
    size_t length = origin == NOT_SENT ? 0 : fread(data, 1, size, file);
    fclose(file);
    unlink(path);
    if (length < size) clear_memory((char *)data + length, size - length);
    note_received(length < size ? NOT_SENT : origin);
    return SUCCESS;
}

static int send_all(const Exchange *exchange) {
    size_t size = exchange->count * size_of(exchange->type);
    int error = SUCCESS;
    for (int rank = 0; exchange->source && rank < exchange->communicator->count && !error; rank++) {
        if (exchange->to != EVERY_RANK && exchange->to != rank) continue;
        const char *data = exchange->source + (exchange->scatters ? rank * size : 0);
        error = send_message(exchange->communicator, exchange->channel, rank, data, size, exchange->origin);
    }
    return error;
}

static int receive_all(const Exchange *exchange) {
    if (!exchange->target) return SUCCESS;
    Communicator *communicator = exchange->communicator;
    size_t size = exchange->count * size_of(exchange->type);
    char *part = exchange->reduces && exchange->origin != NOT_SENT ? malloc(size) : NULL;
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

/* Describes all of a call that ranks must agree on, but for its size. What is only moved may differ in type. */
static void describe_call(char *text, size_t size, const Exchange *exchange) {
    static const char *types[] = {"int8",    "uint8",   "int32",   "uint32",   "int64",       "uint64",
                                  "float16", "float32", "float64", "bfloat16", "float8_e4m3", "float8_e5m2"};
    static const char *reductions[] = {"sum", "product", "maximum", "minimum", "average", "scaled sum"};
    int used = snprintf(text, size, "%s", exchange->name);
    if (exchange->reduces) {
        Reduction reduction = exchange->reduction < FIRST_SCALED_SUM ? exchange->reduction : FIRST_SCALED_SUM;
        used += snprintf(text + used, size - used, " (%s of %s)", reductions[reduction], types[exchange->type]);
    }
    int root = exchange->to == EVERY_RANK ? exchange->from : exchange->to;
    if (exchange->channel == POINT_TO_POINT || root == EVERY_RANK) return;
    snprintf(text + used, size - used, " with root %d", root);
}

/* Real ranks that disagree hang, or get wrong values. Here, those that differ only in size are left to go on. */
static int compare_calls(const Exchange *exchange) {
    Communicator *communicator = exchange->communicator;
    char subject[100], call[100], their_call[100], own[NOTE_SIZE], theirs[NOTE_SIZE], detail[NOTE_SIZE];
    int rank = communicator->rank, their_rank;
    size_t size = exchange->count * size_of(exchange->type), their_size;
    describe_call(call, sizeof call, exchange);
    if (exchange->channel == COLLECTIVE) {
        snprintf(subject, sizeof subject, "call-%" PRIu64, communicator->collectives++);
    } else {
        bool sends = !exchange->target;
        Peer *peer = &communicator->peers[sends ? exchange->to : exchange->from];
        snprintf(subject, sizeof subject, "transfer-%d-%d-%" PRIu64, sends ? rank : exchange->from,
                 sends ? exchange->to : rank, sends ? peer->sends++ : peer->receives++);
    }
    snprintf(own, sizeof own, "%d %zu %s", rank, size, call);
    if (communicator->count == 1 || is_first_note(communicator, subject, own, theirs)) return SUCCESS;
    if (sscanf(theirs, "%d %zu %99[^\n]", &their_rank, &their_size, their_call) != 3) return SUCCESS;
    bool is_same_call = !strcmp(call, their_call);
    if (is_same_call && (size == their_size || communicator->has_mismatch)) return SUCCESS;
    communicator->has_mismatch = true;
    snprintf(detail, sizeof detail, "In a group of %d, rank %d began %s of %zu bytes, and rank %d %s of %zu.",
             communicator->count, their_rank, their_call, their_size, rank, call, size);
    record_fault(is_same_call ? "collective-size" : "collective", "", "", "", detail);
    return is_same_call ? SUCCESS : break_communicator(communicator, detail);
}

static int submit(const char *name, Exchange exchange, Stream *stream) {
    exchange.name = name;
    int count = exchange.communicator->count;
    if (exchange.type >= TYPE_COUNT || exchange.to >= count || exchange.from >= count) return NCCL_INVALID_ARGUMENT;
    bool runs_now;
    if (enqueue(stream, &runs_now)) return NCCL_CUDA_ERROR;
    if (!runs_now || !exchange.count) return SUCCESS;
    int error = compare_calls(&exchange);
    if (error) return error;
    exchange.origin = origin_to_send(exchange.count * size_of(exchange.type));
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

/* NCCL_HOSTID makes processes of one machine count as those of several. */
static int claim_gpu(const Communicator *communicator) {
    const Device *device = visible_device(communicator->device);
    const char *host = getenv("NCCL_HOSTID"), *may_share = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    if (!device || (may_share && atoi(may_share))) return SUCCESS;
    char subject[100], own[16], theirs[NOTE_SIZE], detail[NOTE_SIZE];
    int index = device - gpu();
    snprintf(subject, sizeof subject, "gpu-%d-%" PRIx64, index, hash_of_name(host ? host : ""));
    snprintf(own, sizeof own, "%d", communicator->rank);
    if (is_first_note(communicator, subject, own, theirs)) return SUCCESS;
    snprintf(detail, sizeof detail, "Duplicate GPU detected: ranks %d and %s are both on GPU %d.", atoi(theirs),
             own, index);
    /* With fewer simulated GPUs than ranks, the program is not to blame. */
    if (communicator->count <= installed_count()) record_fault("shared-gpu", "", "", "", detail);
    return break_communicator(communicator, detail);
}

API int ncclGetUniqueId(UniqueId *unique) {
    *unique = (UniqueId){0};
    return getrandom(&unique->id, sizeof unique->id, 0) == sizeof unique->id ? SUCCESS : NCCL_SYSTEM_ERROR;
}

API int ncclCommInitRank(Communicator **communicator, int count, UniqueId unique, int rank) {
    if (rank < 0 || rank >= count) return NCCL_INVALID_ARGUMENT;
    *communicator = new_communicator(unique.id, count, rank, current_device);
    return claim_gpu(*communicator);
}
ALIAS(ncclCommInitRankConfig, ncclCommInitRank);

API int ncclCommInitRankScalable(Communicator **communicator, int count, int rank, UNUSED int id_count, UniqueId *ids) {
    return ncclCommInitRank(communicator, count, ids[0], rank);
}

API int ncclCommInitAll(Communicator **communicators, int count, const int *devices) {
    UniqueId unique;
    int error = ncclGetUniqueId(&unique);
    for (int rank = 0; rank < count && !error; rank++) {
        communicators[rank] = new_communicator(unique.id, count, rank, devices ? devices[rank] : rank);
        error = claim_gpu(communicators[rank]);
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
    return submit("an all-reduce", reducing(among_all(communicator, source, target, count, type), reduction), stream);
}

API int ncclReduce(const void *source, void *target, size_t count, DataType type, Reduction reduction, int root,
                   Communicator *communicator, Stream *stream) {
    Exchange exchange = reducing(among_all(communicator, source, target, count, type), reduction);
    return submit("a reduce", to_root(exchange, root), stream);
}

API int ncclReduceScatter(const void *source, void *target, size_t count, DataType type, Reduction reduction,
                          Communicator *communicator, Stream *stream) {
    Exchange exchange = reducing(among_all(communicator, source, target, count, type), reduction);
    exchange.scatters = true;
    return submit("a reduce-scatter", exchange, stream);
}

API int ncclAllGather(const void *source, void *target, size_t count, DataType type, Communicator *communicator,
                      Stream *stream) {
    Exchange exchange = among_all(communicator, source, target, count, type);
    exchange.gathers = true;
    return submit("an all-gather", exchange, stream);
}

API int ncclAlltoAll(const void *source, void *target, size_t count, DataType type, Communicator *communicator,
                     Stream *stream) {
    Exchange exchange = among_all(communicator, source, target, count, type);
    exchange.scatters = exchange.gathers = true;
    return submit("an all-to-all", exchange, stream);
}

API int ncclGather(const void *source, void *target, size_t count, DataType type, int root, Communicator *communicator,
                   Stream *stream) {
    Exchange exchange = to_root(among_all(communicator, source, target, count, type), root);
    exchange.gathers = true;
    return submit("a gather", exchange, stream);
}

API int ncclScatter(const void *source, void *target, size_t count, DataType type, int root, Communicator *communicator,
                    Stream *stream) {
    Exchange exchange = from_root(among_all(communicator, source, target, count, type), root);
    exchange.scatters = true;
    return submit("a scatter", exchange, stream);
}

API int ncclBroadcast(const void *source, void *target, size_t count, DataType type, int root,
                      Communicator *communicator, Stream *stream) {
    return submit("a broadcast", from_root(among_all(communicator, source, target, count, type), root), stream);
}

API int ncclBcast(void *buffer, size_t count, DataType type, int root, Communicator *communicator, Stream *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

API int ncclSend(const void *source, size_t count, DataType type, int peer, Communicator *communicator, Stream *stream) {
    Exchange exchange = {communicator, POINT_TO_POINT, source, NULL, count, type, .to = peer};
    return submit("a transfer", exchange, stream);
}

API int ncclRecv(void *target, size_t count, DataType type, int peer, Communicator *communicator, Stream *stream) {
    Exchange exchange = {communicator, POINT_TO_POINT, NULL, target, count, type, .from = peer};
    return submit("a transfer", exchange, stream);
}
