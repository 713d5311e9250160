/* Notices when the host reads memory that a kernel should have written.

   hooks/values/ follows torch's own operations and Triton's kernels tensor by tensor, and says when one is running.
   Any other kernel may have written anywhere. */
#include "simulator.h"

static __thread bool in_operation, operation_launched, operation_read, operation_writes;
static __thread int following, sent_origin = UNKNOWN_ORIGIN, received_origin = UNKNOWN_ORIGIN;
static long unfollowed_launches;
static bool any_launch, any_operation;

API void imgtool_note_made_up_read(bool is_integer) {
    static bool recorded[2];
    if (!recorded[is_integer]) record("made-up", "%s", is_integer ? "integer" : "float");
    recorded[is_integer] = true;
    note_doubt(is_integer ? "integer" : "float", "");
}

void note_uncomputed_work(void) {
    any_launch = true;
    if (in_operation) {
        operation_launched = true;
    } else if (!following) {
        __atomic_add_fetch(&unfollowed_launches, 1, __ATOMIC_RELAXED);
    }
}

/* Returns whether the read is of an operation's own working memory, which contains nothing of use. */
bool note_read_by_host(void) {
    if (!in_operation && any_launch) imgtool_note_made_up_read(true);
    operation_read |= in_operation && operation_launched;
    return in_operation && operation_launched;
}

API long imgtool_unfollowed_launches(void) { return unfollowed_launches; }

/* torch.tensor() copies outside any operation, and the hooks then give back what they do not keep. */
bool hooks_see_uploads(void) { return any_operation; }

bool hooks_write_result(void) { return in_operation && operation_writes; }

int origin_to_send(size_t size) {
    if (sent_origin != UNKNOWN_ORIGIN) return sent_origin;
    return size > LARGEST_COPY ? NOT_SENT : any_launch ? DOUBTFUL : REAL;
}

void note_received(int origin) {
    if (origin > received_origin) received_origin = origin;
    if (origin != REAL) note_uncomputed_work();
}

/* Sets the origin of what this thread sends, and returns the worst that it has received since the last call. */
API int imgtool_exchange_origin(int origin) {
    int received = received_origin;
    sent_origin = origin;
    received_origin = UNKNOWN_ORIGIN;
    return received;
}

API void imgtool_follow_kernels(int change) { following += change; }

API void imgtool_begin_operation(bool writes_result) {
    in_operation = any_operation = true;
    operation_writes = writes_result;
    operation_launched = operation_read = false;
}

/* The lowest bit says that the operation read back a result of its own kernels, and the next that memory peaked. */
API int imgtool_end_operation(void) {
    in_operation = false;
    return operation_read | has_new_peak() << 1;
}
