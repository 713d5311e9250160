/* NCCL's calls. A group of them sends all that it has, and then receives.

   Ranks compare their calls without waiting: the first to make one leaves its description, as a symbolic link. */
#include "messages.h"

#include <sys/random.h>

/* Only peers on NVLink get buffers of their own, and a machine has eight GPUs at most. */
enum { NO_COLOR = -1, MOST_NEAR_PEERS = 7 };

typedef struct {
    uint64_t id;
    char unused[120];
} UniqueId;

typedef struct {
    size_t count;
    Exchange *calls;
} Captured;

static __thread Captured *captured;
static __thread Exchange *pending;
static __thread size_t pending_count;
static __thread int group_depth;
static __thread Communicator *sends_to_itself;

API const char *ncclGetLastError(void) { return last_error; }

static int finish_pending(void) {
    int error = SUCCESS;
    if (sends_to_itself || (pending_count && pending->communicator->members.ranks)) {
        error = exchange_with_stand_ins(pending, pending_count, sends_to_itself);
        if (sends_to_itself) sends_to_itself->all_to_alls++;
    } else {
        for (size_t index = 0; index < pending_count && !error; index++) error = send_all(&pending[index]);
        for (size_t index = 0; index < pending_count && !error; index++) error = receive_all(&pending[index]);
    }
    pending_count = 0;
    sends_to_itself = NULL;
    return error;
}

/* The real library allocates buffers for a ring, and for each peer, when it first uses them. */
static void note_connections(const Exchange *exchange) {
    Communicator *communicator = exchange->communicator;
    int peers = communicator->count - 1, made = 0;
    if (communicator->is_gloo || !peers) return;
    if (exchange->channel == COLLECTIVE && !(exchange->scatters && exchange->gathers)) {
        made = !communicator->has_ring;
        communicator->has_ring = true;
    } else {
        if (exchange->channel == POINT_TO_POINT) {
            int other = exchange->target ? exchange->from : exchange->to;
            const Peer *peer = &communicator->peers[other];
            peers = communicator->connected_peers + (other != communicator->rank && !peer->sends && !peer->receives);
        }
        made = (peers < MOST_NEAR_PEERS ? peers : MOST_NEAR_PEERS) - communicator->connected_peers;
        communicator->connected_peers += made;
    }
    const Device *device = visible_device(communicator->device);
    if (made && device) record("connections", "%d\t%d", (int)(device - gpu()), made);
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
    int rank = communicator->rank, their_rank, running = running_count(), were_running;
    size_t size = size_for_each(exchange), their_size;
    if (exchange->channel == COLLECTIVE) {
        snprintf(subject, sizeof subject, "call-%" PRIu64, communicator->collectives++);
    } else {
        bool sends = !exchange->target;
        Peer *peer = &communicator->peers[sends ? exchange->to : exchange->from];
        snprintf(subject, sizeof subject, "transfer-%d-%d-%" PRIu64, sends ? rank : exchange->from,
                 sends ? exchange->to : rank, sends ? peer->sends++ : peer->receives++);
        if (!is_running(communicator, sends ? exchange->to : exchange->from)) return SUCCESS;
    }
    describe_call(call, sizeof call, exchange);
    snprintf(own, sizeof own, "%d %d %zu %s", rank, running, size, call);
    if (communicator->count == 1 || is_first_note(communicator, subject, own, theirs)) return SUCCESS;
    if (sscanf(theirs, "%d %d %zu %99[^\n]", &their_rank, &were_running, &their_size, their_call) != 4) return SUCCESS;
    bool is_same_call = !strcmp(call, their_call);
    /* A size may have been agreed on while this rank was still stood in for. */
    if (is_same_call && (size == their_size || communicator->has_mismatch || running != were_running)) return SUCCESS;
    communicator->has_mismatch = true;
    snprintf(detail, sizeof detail, "In a group of %d, rank %d began %s of %zu bytes, and rank %d %s of %zu.",
             communicator->count, their_rank, their_call, their_size, rank, call, size);
    record_fault(is_same_call ? "collective-size" : "collective", "", "", "", detail);
    return is_same_call ? SUCCESS : break_communicator(communicator, detail);
}

static int begin(Exchange exchange) {
    Communicator *communicator = exchange.communicator;
    bool is_to_itself = exchange.channel == POINT_TO_POINT && !exchange.target && exchange.to == communicator->rank;
    if (is_to_itself && communicator->members.ranks) sends_to_itself = communicator;
    if (!exchange.count) return SUCCESS;
    note_connections(&exchange);
    int error = compare_calls(&exchange);
    if (error) return error;
    exchange.origin = origin_to_send(size_for_each(&exchange));
    pending = realloc(pending, (pending_count + 1) * sizeof *pending);
    pending[pending_count++] = exchange;
    return group_depth ? SUCCESS : finish_pending();
}

static int submit(const char *name, Exchange exchange, Stream *stream) {
    exchange.name = name;
    int count = exchange.communicator->count;
    if (exchange.type >= TYPE_COUNT || exchange.to >= count || exchange.from >= count) return NCCL_INVALID_ARGUMENT;
    bool runs_now = true;
    if (!exchange.communicator->is_gloo && enqueue(stream, &runs_now)) return NCCL_CUDA_ERROR;
    if (runs_now) return begin(exchange);
    if (captured) {
        captured->calls = realloc(captured->calls, (captured->count + 1) * sizeof exchange);
        captured->calls[captured->count++] = exchange;
    }
    return SUCCESS;
}

/* hooks/values/collectives.py keeps the calls that a CUDA graph captures, and makes them in their turn at each replay. */

API Captured *imgtool_keep_calls(void) { return captured = calloc(1, sizeof *captured); }

API void imgtool_stop_keeping_calls(void) { captured = NULL; }

API int imgtool_replay_calls(const Captured *kept) {
    int error = SUCCESS;
    for (size_t index = 0; index < kept->count && !error; index++) error = begin(kept->calls[index]);
    return error;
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
    if (has_stand_ins()) find_members(*communicator);
    return claim_gpu(*communicator);
}
ALIAS(ncclCommInitRankConfig, ncclCommInitRank);

/* Where ranks are stood in for, hooks/gloo.py makes gloo's calls with this. */
API Communicator *imgtool_gloo_communicator(int count, int rank) {
    Communicator *communicator = new_communicator(0, count, rank, 0);
    communicator->is_gloo = true;
    find_members(communicator);
    return communicator;
}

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
    if (parent->members.ranks) return give_up("ncclCommSplit, in a job whose ranks are stood in for");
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
    *reduction = add_scaled_sum(read_number(factor, 0, type));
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
