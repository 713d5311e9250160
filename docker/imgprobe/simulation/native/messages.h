/* What NCCL's calls, their messages and the stand-ins for absent ranks share. */
#ifndef MESSAGES_H
#define MESSAGES_H

#include "reductions.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

enum { NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
enum { EVERY_RANK = -1, UNKNOWN_RANK = -1, NOTE_SIZE = 400 };

/* Sends and collectives are matched separately, each in the order of the calls. */
typedef enum { COLLECTIVE, POINT_TO_POINT } Channel;

typedef struct {
    uint64_t sent[2], received[2], sends, receives;
} Peer;

/* Ranks of the whole job. */
typedef struct {
    int count;
    int *ranks;
} Ranks;

typedef struct {
    uint64_t id, splits, collectives, exchanges, all_to_alls;
    int count, rank, device;
    volatile bool aborted;
    bool has_mismatch, is_gloo, has_ring;
    int connected_peers;
    /* These are set only if ranks are stood in for. torch makes a communicator for each pair within a group. */
    Ranks members, group;
    Peer peers[];
} Communicator;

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
    uint64_t number;
} Exchange;

static inline size_t size_for_each(const Exchange *exchange) { return exchange->count * size_of(exchange->type); }

/* messages.c */
extern char last_error[NOTE_SIZE];
void path_of(char *path, const Communicator *communicator, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void message_path(char *path, const Communicator *communicator, Channel channel, int from, int to, uint64_t number);
int give_up(const char *what);
bool is_first_note(const Communicator *communicator, const char *subject, const char *own, char *theirs);
int break_communicator(const Communicator *communicator, const char *why);
int write_message(const char *path, const void *data, size_t size, int origin);
int wait_for(const Communicator *communicator, const char *path);
int read_message(const char *path, size_t offset, void *data, size_t size);
int send_all(const Exchange *exchange);
int receive_all(const Exchange *exchange);
void finish_reduction(const Exchange *exchange);
Reduction add_scaled_sum(double factor);

/* stand_ins.c */
bool has_stand_ins(void);
int running_count(void);
bool is_running(const Communicator *communicator, int rank);
void find_members(Communicator *communicator);
int exchange_with_stand_ins(Exchange *exchanges, size_t count, const Communicator *sends_to_itself);

#endif
