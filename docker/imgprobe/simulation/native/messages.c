/* Carries NCCL's messages between the processes of one machine.

   A message is a file, so sending never blocks. Unlike the real library, receiving blocks the calling thread. A message
   begins with a byte that says how real its values are. Large ones that are made up are left out, and read as zeros. */
#include "messages.h"

#include <stdarg.h>
#include <time.h>

enum { LONGEST_WAIT_SECONDS = 600, MAX_SCALED_SUMS = 64 };

char last_error[NOTE_SIZE];
static double sum_factors[MAX_SCALED_SUMS];

void path_of(char *path, const Communicator *communicator, const char *format, ...) {
    int used = snprintf(path, PATH_MAX, "%s/messages/%" PRIx64 "-", scratch_folder(), communicator->id);
    va_list arguments;
    va_start(arguments, format);
    if (used < PATH_MAX) vsnprintf(path + used, PATH_MAX - used, format, arguments);
    va_end(arguments);
}

void message_path(char *path, const Communicator *communicator, Channel channel, int from, int to, uint64_t number) {
    path_of(path, communicator, "%d-%d-%d-%" PRIu64, channel, from, to, number);
}

int give_up(const char *what) {
    record("not-simulated", "%s\t", what);
    snprintf(last_error, sizeof last_error, "%s", what);
    return NCCL_SYSTEM_ERROR;
}

/* Leaves a note for the communicator's other ranks. If one of them was first, this returns false and gives theirs. */
bool is_first_note(const Communicator *communicator, const char *subject, const char *own, char *theirs) {
    char path[PATH_MAX];
    path_of(path, communicator, "%s", subject);
    if (own && (!symlink(own, path) || errno != EEXIST)) return true;
    ssize_t length = readlink(path, theirs, NOTE_SIZE - 1);
    if (length >= 0) theirs[length] = '\0';
    return length < 0;
}

/* The other ranks get the same error, as soon as they wait for a message. */
int break_communicator(const Communicator *communicator, const char *why) {
    if (is_first_note(communicator, "broken", why, last_error)) snprintf(last_error, sizeof last_error, "%s", why);
    return NCCL_INVALID_USAGE;
}

int write_message(const char *path, const void *data, size_t size, int origin) {
    char unfinished[PATH_MAX + 8];
    snprintf(unfinished, sizeof unfinished, "%s.part", path);
    FILE *file = fopen(unfinished, "wbe");
    bool written = file && fputc(origin, file) != EOF && (origin == NOT_SENT || fwrite(data, 1, size, file) == size);
    if (file && fclose(file)) written = false;
    return written && !rename(unfinished, path) ? SUCCESS : give_up("a collective for which there was no disk space");
}

int wait_for(const Communicator *communicator, const char *path) {
    time_t deadline = time(NULL) + LONGEST_WAIT_SECONDS;
    for (int pause = 50; access(path, F_OK); pause = pause < 5000 ? pause * 2 : pause) {
        if (communicator->aborted) return NCCL_SYSTEM_ERROR;
        if (pause >= 5000 && !is_first_note(communicator, "broken", NULL, last_error)) return NCCL_INVALID_USAGE;
        if (time(NULL) > deadline) return give_up("a collective that another rank did not join within ten minutes");
        usleep(pause);
    }
    return SUCCESS;
}

/* Returns the values' origin, or UNKNOWN_ORIGIN if there is no such message. */
int read_message(const char *path, size_t offset, void *data, size_t size) {
    FILE *file = fopen(path, "rbe");
    if (!file) return UNKNOWN_ORIGIN;
    int origin = fgetc(file);
    size_t length = origin == NOT_SENT || fseeko(file, offset, SEEK_CUR) ? 0 : fread(data, 1, size, file);
    fclose(file);
    if (length < size) clear_memory((char *)data + length, size - length);
    note_received(length < size ? NOT_SENT : origin);
    return length < size ? NOT_SENT : origin;
}

static int receive_message(Communicator *communicator, Channel channel, int from, void *data, size_t size) {
    char path[PATH_MAX];
    message_path(path, communicator, channel, from, communicator->rank, communicator->peers[from].received[channel]++);
    int error = wait_for(communicator, path);
    if (error) return error;
    read_message(path, 0, data, size);
    unlink(path);
    return SUCCESS;
}

int send_all(const Exchange *exchange) {
    Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange);
    char path[PATH_MAX];
    int error = SUCCESS;
    for (int rank = 0; exchange->source && rank < communicator->count && !error; rank++) {
        if (exchange->to != EVERY_RANK && exchange->to != rank) continue;
        uint64_t number = communicator->peers[rank].sent[exchange->channel]++;
        message_path(path, communicator, exchange->channel, communicator->rank, rank, number);
        error = write_message(path, exchange->source + (exchange->scatters ? rank * size : 0), size, exchange->origin);
    }
    return error;
}

int receive_all(const Exchange *exchange) {
    if (!exchange->target) return SUCCESS;
    Communicator *communicator = exchange->communicator;
    size_t size = size_for_each(exchange);
    char *part = exchange->reduces && exchange->origin != NOT_SENT ? malloc(size) : NULL;
    int error = SUCCESS;
    for (int rank = 0; rank < communicator->count && !error; rank++) {
        if (exchange->from != EVERY_RANK && exchange->from != rank) continue;
        char *data = part && rank ? part : exchange->target + (exchange->gathers ? rank * size : 0);
        error = receive_message(communicator, exchange->channel, rank, data, size);
        if (data == part) reduce(exchange->target, part, exchange->count, exchange->type, exchange->reduction);
    }
    if (part) finish_reduction(exchange);
    free(part);
    return error;
}

void finish_reduction(const Exchange *exchange) {
    if (exchange->reduction < AVERAGE) return;
    double average = 1.0 / exchange->communicator->count;
    double factor = exchange->reduction == AVERAGE ? average : sum_factors[exchange->reduction - FIRST_SCALED_SUM];
    scale(exchange->target, exchange->count, exchange->type, factor);
}

Reduction add_scaled_sum(double factor) {
    static unsigned made;
    unsigned slot = __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED) % MAX_SCALED_SUMS;
    sum_factors[slot] = factor;
    return FIRST_SCALED_SUM + slot;
}
