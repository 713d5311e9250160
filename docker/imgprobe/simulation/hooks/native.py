"""The functions that the preloaded library offers to these hooks."""

from __future__ import annotations

import ctypes
import re

# PyDLL keeps the interpreter's lock, which is quicker for calls as short as these.
_library = ctypes.PyDLL(None)

begin_operation = _library.imgtool_begin_operation
end_operation = _library.imgtool_end_operation
follow_kernels = _library.imgtool_follow_kernels
exchange_origin = _library.imgtool_exchange_origin
note_made_up_read = _library.imgtool_note_made_up_read
set_line_finder = _library.imgtool_set_line_finder
set_doubt_watcher = _library.imgtool_set_doubt_watcher
unfollowed_launches = _library.imgtool_unfollowed_launches
unfollowed_launches.restype = ctypes.c_long
clear_memory = _library.imgtool_clear_memory
clear_memory.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
allow_overdraft = _library.imgtool_allow_overdraft
take_new_peak = _library.imgtool_take_new_peak
peak = _library.imgtool_peak
peak.restype = ctypes.c_size_t
name_use = _library.imgtool_name_use
name_use.argtypes = (ctypes.c_void_p, ctypes.c_int)
end_step = _library.imgtool_end_step
record_uses = _library.imgtool_record_uses
stand_in = _library.imgtool_stand_in
expect_communicator = _library.imgtool_expect_communicator
settle_sends = _library.imgtool_settle_sends
keep_calls = _library.imgtool_keep_calls
keep_calls.restype = ctypes.c_void_p
stop_keeping_calls = _library.imgtool_stop_keeping_calls
# This waits for other ranks, so it lets other threads run.
replay_calls = ctypes.CDLL(None).imgtool_replay_calls
replay_calls.argtypes = (ctypes.c_void_p,)
spares = _library.imgtool_spares
spares.restype = ctypes.c_bool
# end_operation returns these bits.
READ_ITS_OWN_KERNEL, MEMORY_PEAKED = 1, 2


def field(text: str) -> bytes:
    """A field has no newline or tab. activity.py turns the unit separator back into a newline."""
    return re.sub(r"\s*\n\s*", "\x1f", text.strip()).replace("\t", " ").replace("\0", "").encode(errors="replace")


def record(kind: str, *fields: str) -> None:
    _library.imgtool_record(kind.encode(), b"\t".join(map(field, fields)))
