/* Notices when the host reads memory that a kernel should have written.

   hooks/values.py follows torch's own operations tensor by tensor, and says when one is running. Any other kernel
   may have written anywhere. */
#include "simulator.h"

static __thread bool in_operation, operation_launched, operation_read;
static long unfollowed_launches;
static bool any_launch;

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
    } else {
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

API void imgtool_begin_operation(void) {
    in_operation = true;
    operation_launched = operation_read = false;
}

/* Returns whether the operation read back a result of its own kernels. */
API int imgtool_end_operation(void) {
    in_operation = false;
    return operation_read;
}
