/* Stands in for the ranks of a large job that do not run, and has a rank started when nothing can stand for it.

   In a collective, an absent rank gives what the nearest running rank below it gave. In an all-to-all it sends what this
   rank sends to itself, and in a ring it answers a send with the same values. Any other transfer, and a broadcast of a
   flag or of integers, needs the real rank. That one begins from its start, so messages are kept for it to catch up with. */
#include "messages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* hooks/launcher.py reads these from the file `ranks`, which has a byte for each rank. */
enum { ABSENT, IN_A_PIPELINE = 3, BROADCASTS = 4 };
enum { MOST_RUNNING = 16, MOST_FLAGS = 16, MOST_UNANSWERED = 32 };
#define ALWAYS_KEPT ((size_t)64 << 10)
#define MOST_KEPT ((size_t)256 << 20)

static volatile char *reasons;
static int world_size;

static __thread struct {
    uint64_t id;
    Ranks members, group;
} next;

/* Sends to absent ranks, which are a ring's if receives of the same sizes follow before anything else. */
static struct {
    Communicator *communicator;
    int to;
    size_t size;
    uint64_t number;
} unanswered[MOST_UNANSWERED];
static size_t unanswered_count;
static pthread_mutex_t unanswered_lock = PTHREAD_MUTEX_INITIALIZER;

API bool imgtool_stand_in(const char *path) {
    struct stat status;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return false;
    void *mapped = fstat(file, &status) ? MAP_FAILED
                                        : mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return false;
    world_size = status.st_size;
    reasons = mapped;
    return true;
}

bool has_stand_ins(void) { return reasons; }

/* This holds for a rank's helpers too, such as one that writes its checkpoints. */
bool is_large_job(void) { return getenv("IMGTOOL_SIMULATION_LAUNCH"); }

int running_count(void) {
    int count = 0;
    for (int rank = 0; rank < world_size; rank++) count += reasons[rank] != ABSENT;
    return count;
}

bool is_running(const Communicator *communicator, int rank) {
    if (!communicator->members.ranks || rank == communicator->rank) return true;
    return communicator->members.ranks[rank] != UNKNOWN_RANK && reasons[communicator->members.ranks[rank]] != ABSENT;
}

static Ranks copy_of(const int *ranks, int count) {
    return (Ranks){count, memcpy(malloc(count * sizeof *ranks), ranks, count * sizeof *ranks)};
}

/* Describes the communicator that this thread makes next. */
API void imgtool_expect_communicator(uint64_t id, const int *members, int count, const int *group, int group_count) {
    free(next.members.ranks);
    free(next.group.ranks);
    next.id = id;
    next.members = copy_of(members, count);
    next.group = copy_of(group, group_count);
}

void find_members(Communicator *communicator) {
    if (next.members.count == communicator->count) {
        communicator->id = next.id;
        communicator->members = next.members;
        communicator->group = next.group;
        next.members = next.group = (Ranks){0};
        return;
    }
    /* A library that calls NCCL itself does not say who takes part. */
    communicator->members = (Ranks){communicator->count, malloc(communicator->count * sizeof(int))};
    for (int rank = 0; rank < communicator->count; rank++) {
        communicator->members.ranks[rank] = communicator->count == world_size ? rank : UNKNOWN_RANK;
    }
}

static int start(const Communicator *communicator, int rank, char reason) {
    if (is_running(communicator, rank)) return SUCCESS;
    int wanted = communicator->members.ranks[rank], room = MOST_RUNNING - running_count();
    if (wanted == UNKNOWN_RANK) return give_up("a message from an absent rank, in a communicator that is not torch's");
    if (room <= 0) return give_up("a job in which more than 16 ranks behave differently");
    reasons[wanted] = reason;
    /* A pipeline's stages would otherwise start one after another. */
    Ranks group = communicator->group;
    if (reason != IN_A_PIPELINE || group.count == world_size || group.count > room + 1) return SUCCESS;
    for (int at = 0; at < group.count; at++) {
        if (reasons[group.ranks[at]] == ABSENT) reasons[group.ranks[at]] = reason;
    }
    return SUCCESS;
}

/* Collectives */

static void collective_path(char *path, const Exchange *exchange, int from, int to) {
    path_of(path, exchange->communicator, "shared-%" PRIu64 "-%d-%d", exchange->number, from, to);
}

/* Once MOST_KEPT is used up, only the ranks that already run get a large message, each through a link of its own. */
static int publish(const Exchange *exchange) {
    static size_t kept;
    const Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange) * (exchange->scatters ? communicator->count : 1);
    char shared[PATH_MAX], own[PATH_MAX], theirs[PATH_MAX];
    collective_path(shared, exchange, communicator->rank, EVERY_RANK);
    bool is_free = exchange->origin == NOT_SENT || size <= ALWAYS_KEPT;
    if (is_free || (size <= LARGEST_COPY && __atomic_add_fetch(&kept, size, __ATOMIC_RELAXED) <= MOST_KEPT)) {
        return write_message(shared, exchange->source, size, exchange->origin);
    }
    collective_path(own, exchange, communicator->rank, communicator->rank);
    int error = write_message(own, exchange->source, size, exchange->origin);
    for (int rank = 0; rank < communicator->count && !error; rank++) {
        if (rank == communicator->rank || !is_running(communicator, rank)) continue;
        if (exchange->to != EVERY_RANK && exchange->to != rank) continue;
        collective_path(theirs, exchange, communicator->rank, rank);
        if (link(own, theirs)) error = give_up("a collective for which there was no disk space");
    }
    if (!exchange->target) unlink(own);
    return error ? error : write_message(shared, NULL, 0, NOT_SENT);
}

/* With no `data`, this only waits for the rank. */
static int fetch(const Exchange *exchange, int from, char *data) {
    const Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange), offset = exchange->scatters ? communicator->rank * size : 0;
    char shared[PATH_MAX], own[PATH_MAX];
    collective_path(shared, exchange, from, EVERY_RANK);
    collective_path(own, exchange, from, communicator->rank);
    int error = wait_for(communicator, shared);
    if (!error && data && read_message(own, offset, data, size) == UNKNOWN_ORIGIN) read_message(shared, offset, data, size);
    unlink(own);
    return error;
}

static void leave_out(char *target, size_t size) {
    clear_memory(target, size);
    note_received(NOT_SENT);
}

static int receive_from_root(const Exchange *exchange) {
    bool is_weights = exchange->type >= F16 && exchange->count > MOST_FLAGS;
    if (is_weights && !is_running(exchange->communicator, exchange->from)) {
        leave_out(exchange->target, size_for_each(exchange));
        return SUCCESS;
    }
    int error = start(exchange->communicator, exchange->from, BROADCASTS);
    return error ? error : fetch(exchange, exchange->from, exchange->target);
}

/* torch gathers into a list with one broadcast from each rank. `model` is such a one from a rank that runs. */
static void repeat_broadcast(const Exchange *exchange, const Exchange *model) {
    size_t size = size_for_each(exchange);
    if (exchange->origin == NOT_SENT || size != size_for_each(model)) {
        leave_out(exchange->target, size);
    } else {
        memmove(exchange->target, model->source ? model->source : model->target, size);
        note_received(DOUBTFUL);
    }
}

static int receive_from_all(const Exchange *exchange) {
    const Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange);
    char *part = exchange->origin == NOT_SENT ? NULL : malloc(size);
    int error = SUCCESS, giver = 0;
    while (!is_running(communicator, giver)) giver++;
    for (int rank = 0; rank < communicator->count && !error; rank++) {
        bool is_next_giver = rank > giver && is_running(communicator, rank);
        if (is_next_giver) giver = rank;
        if (is_next_giver || !rank) error = fetch(exchange, giver, part);
        if (!part) continue;
        if (rank != giver) note_received(DOUBTFUL);
        if (exchange->reduces && rank) {
            reduce(exchange->target, part, exchange->count, exchange->type, exchange->reduction);
        } else {
            memcpy(exchange->target + rank * size, part, size);
        }
    }
    if (!part) leave_out(exchange->target, size * (exchange->gathers ? communicator->count : 1));
    if (part && exchange->reduces) finish_reduction(exchange);
    free(part);
    return error;
}

/* Transfers */

static int start_unanswered(void) {
    int error = SUCCESS;
    for (size_t at = 0; at < unanswered_count && !error; at++) {
        error = start(unanswered[at].communicator, unanswered[at].to, IN_A_PIPELINE);
    }
    unanswered_count = 0;
    return error;
}

/* The program waits for its sends, or ends. */
API void imgtool_settle_sends(void) {
    pthread_mutex_lock(&unanswered_lock);
    start_unanswered();
    pthread_mutex_unlock(&unanswered_lock);
}

static int send_to_peer(const Exchange *exchange, bool is_all_to_all) {
    Communicator *communicator = exchange->communicator;
    uint64_t *sent = &communicator->peers[exchange->to].sent[POINT_TO_POINT];
    if (is_running(communicator, exchange->to)) return send_all(exchange);
    if (is_all_to_all) {
        ++*sent;
        return SUCCESS;
    }
    pthread_mutex_lock(&unanswered_lock);
    int error = unanswered_count == MOST_UNANSWERED ? start_unanswered() : SUCCESS;
    unanswered[unanswered_count++] = (__typeof__(*unanswered)){communicator, exchange->to, size_for_each(exchange), *sent};
    pthread_mutex_unlock(&unanswered_lock);
    return error ? error : send_all(exchange);
}

static bool answer_in_a_ring(const Exchange *exchange) {
    pthread_mutex_lock(&unanswered_lock);
    bool is_ring = unanswered_count && unanswered->size == size_for_each(exchange);
    if (is_ring) {
        char path[PATH_MAX];
        const Communicator *sender = unanswered->communicator;
        message_path(path, sender, POINT_TO_POINT, sender->rank, unanswered->to, unanswered->number);
        read_message(path, 0, exchange->target, unanswered->size);
        note_received(DOUBTFUL);
        exchange->communicator->peers[exchange->from].received[POINT_TO_POINT]++;
        memmove(unanswered, unanswered + 1, --unanswered_count * sizeof *unanswered);
    }
    pthread_mutex_unlock(&unanswered_lock);
    return is_ring;
}

static int receive_from_peer(const Exchange *exchange) {
    if (!is_running(exchange->communicator, exchange->from) && answer_in_a_ring(exchange)) return SUCCESS;
    imgtool_settle_sends();
    int error = start(exchange->communicator, exchange->from, IN_A_PIPELINE);
    return error ? error : receive_all(exchange);
}

/* A rank leaves a mark when it has sent its parts. One that started later finds the mark, and no part for itself. */
static int receive_in_all_to_all(const Exchange *exchange, const Exchange *to_itself) {
    Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange);
    char path[PATH_MAX];
    uint64_t number = communicator->peers[exchange->from].received[POINT_TO_POINT]++;
    if (is_running(communicator, exchange->from)) {
        path_of(path, communicator, "sent-%" PRIu64 "-%d", communicator->all_to_alls, exchange->from);
        int error = wait_for(communicator, path);
        if (error) return error;
        message_path(path, communicator, POINT_TO_POINT, exchange->from, communicator->rank, number);
        if (read_message(path, 0, exchange->target, size) != UNKNOWN_ORIGIN) return unlink(path), SUCCESS;
    }
    if (to_itself && to_itself->origin != NOT_SENT && size_for_each(to_itself) == size) {
        memmove(exchange->target, to_itself->source, size);
        note_received(to_itself->origin > DOUBTFUL ? to_itself->origin : DOUBTFUL);
    } else {
        leave_out(exchange->target, size);
    }
    return SUCCESS;
}

/* Takes one group of calls. If it has a send to the caller itself, its transfers in that communicator are an all-to-all. */
int exchange_with_stand_ins(Exchange *exchanges, size_t count, const Communicator *sends_to_itself) {
    const Exchange *to_itself = NULL, *model = NULL;
    int error = SUCCESS;
    for (const Exchange *each = exchanges; each < exchanges + count; each++) {
        if (each->channel == COLLECTIVE || each->source) imgtool_settle_sends();
    }
    for (Exchange *each = exchanges; each < exchanges + count && !error; each++) {
        if (each->channel == COLLECTIVE) each->number = each->communicator->exchanges++;
        if (!each->source) continue;
        bool is_all_to_all = each->communicator == sends_to_itself;
        error = each->channel == COLLECTIVE ? publish(each) : send_to_peer(each, is_all_to_all);
        if (each->channel == POINT_TO_POINT && each->to == each->communicator->rank) to_itself = each;
        if (each->channel == COLLECTIVE && each->from == each->communicator->rank && !each->scatters) model = each;
    }
    if (sends_to_itself && !error) {
        char path[PATH_MAX];
        path_of(path, sends_to_itself, "sent-%" PRIu64 "-%d", sends_to_itself->all_to_alls, sends_to_itself->rank);
        error = write_message(path, NULL, 0, NOT_SENT);
    }
    for (const Exchange *each = exchanges; each < exchanges + count && !error; each++) {
        if (!each->target) continue;
        bool is_part_of_gather = model && model->communicator == each->communicator && each->channel == COLLECTIVE;
        if (each->channel == COLLECTIVE && each->from == EVERY_RANK) {
            error = receive_from_all(each);
        } else if (is_part_of_gather && !is_running(each->communicator, each->from)) {
            repeat_broadcast(each, model);
        } else if (each->channel == COLLECTIVE) {
            error = receive_from_root(each);
            if (is_part_of_gather) model = each;
        } else {
            bool is_all_to_all = each->communicator == sends_to_itself;
            error = is_all_to_all ? receive_in_all_to_all(each, to_itself) : receive_from_peer(each);
        }
    }
    return error;
}
