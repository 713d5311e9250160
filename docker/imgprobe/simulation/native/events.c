/* The log that all simulated processes append to. A line is a process id, a rank, a kind and fields, between tabs. */
#include "simulator.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <unistd.h>

static char folder[PATH_MAX];
static void (*find_python_line)(char *text, size_t size);
static void (*watch_doubt)(const char *kind, const char *name);

/* The folder is read as the library loads, because a program may clear its environment later. */
__attribute__((constructor)) static void read_folder(void) {
    const char *value = getenv("IMGTOOL_SIMULATION");
    snprintf(folder, sizeof folder, "%s", value ? value : "");
}

const char *scratch_folder(void) {
    if (!folder[0]) read_folder();
    return folder;
}

void *new_handle(void) { return calloc(1, 64); }

const char *library_at(const void *address) {
    Dl_info info;
    return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

void record(const char *kind, const char *format, ...) {
    char *fields, *line, path[PATH_MAX + 16];
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&fields, format, arguments);
    va_end(arguments);
    if (length < 0) return;
    const char *rank = getenv("RANK");
    length = asprintf(&line, "%d\t%d\t%s\t%s\n", getpid(), rank ? atoi(rank) : -1, kind, fields);
    free(fields);
    if (length < 0) return;
    snprintf(path, sizeof path, "%s/events", scratch_folder());
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0 || write(file, line, length) != length) perror("imgtool: the simulator cannot write its log");
    if (file >= 0) close(file);
    free(line);
}

API void imgtool_record(const char *kind, const char *fields) { record(kind, "%s", fields); }

API void imgtool_set_line_finder(void (*finder)(char *, size_t)) { find_python_line = finder; }

API void imgtool_set_doubt_watcher(void (*watcher)(const char *, const char *)) { watch_doubt = watcher; }

bool is_python_thread(void) {
    static void *(*state_of_thread)(void);
    if (!state_of_thread) state_of_thread = (void *(*)(void))real_dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    return state_of_thread && state_of_thread();
}

void python_line(char *text, size_t size) {
    *text = '\0';
    if (find_python_line) find_python_line(text, size);
}

/* Tells hooks/doubts.py of something that may differ on a real GPU. This takes Python's lock, so hold no other. */
void note_doubt(const char *kind, const char *name) {
    if (watch_doubt && is_python_thread()) watch_doubt(kind, name);
}

void record_fault(const char *kind, const char *kernel, const char *library, const char *codes, const char *detail) {
    char line[1024];
    python_line(line, sizeof line);
    record("fault", "%s\t%s\t%s\t%s\t%s\t%s", kind, kernel, library, codes, detail, line);
}

/* Such a call returns an error, because success would leave its outputs unset. */
int not_simulated(const char *name, const void *caller, bool *recorded, int error) {
    if (!*recorded) record("not-simulated", "%s\t%s", name, library_at(caller));
    *recorded = true;
    note_doubt("call", name);
    return error;
}
