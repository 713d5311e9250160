/* Notices what works here and often not on a cluster: a write into an installed package, and use of the network. */
#undef _FORTIFY_SOURCE
#include "simulator.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_NOTES = 20 };

void note_with_line(const char *kind, const char *subject, int *count) {
    static __thread bool is_noting;
    if (is_noting || !scratch_folder()[0] || strpbrk(subject, "\t\n") || ++*count > MOST_NOTES) return;
    int saved = errno;
    char line[1024] = "";
    is_noting = true;
    if (is_python_thread()) python_line(line, sizeof line);
    record(kind, "%s\t%s", subject, line);
    is_noting = false;
    errno = saved;
}

/* Python and numba carry on if they cannot write to __pycache__. */
static void note_write(const char *path, bool succeeded) {
    static int count;
    if (!succeeded && errno != EROFS && errno != EACCES) return;
    if (!strstr(path, "/site-packages/") && !strstr(path, "/dist-packages/")) return;
    if (!strstr(path, "/__pycache__")) note_with_line("venv-write", path, &count);
}

#define WATCH_OPEN(name, folder, ...) \
    FIND_REAL(name); \
    va_list rest; \
    va_start(rest, flags); \
    mode_t mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, mode_t) : 0; \
    va_end(rest); \
    char other[PATH_MAX]; \
    path = path_to_open(folder, path, flags & O_TRUNC, other); \
    int file = real(__VA_ARGS__, flags, mode); \
    if ((flags & O_ACCMODE) != O_RDONLY) note_write(path, file >= 0); \
    return file
API int open(const char *path, int flags, ...) { WATCH_OPEN(open, AT_FDCWD, path); }
API int open64(const char *path, int flags, ...) { WATCH_OPEN(open64, AT_FDCWD, path); }
API int openat(int folder, const char *path, int flags, ...) { WATCH_OPEN(openat, folder, folder, path); }
API int openat64(int folder, const char *path, int flags, ...) { WATCH_OPEN(openat64, folder, folder, path); }

#define WATCH_FOPEN(name) \
    API FILE *name(const char *path, const char *mode) { \
        FIND_REAL(name); \
        char other[PATH_MAX]; \
        FILE *file = real(path_to_open(AT_FDCWD, path, mode[0] == 'w', other), mode); \
        if (strpbrk(mode, "wa+")) note_write(path, file != NULL); \
        return file; \
    }
WATCH_FOPEN(fopen)
WATCH_FOPEN(fopen64)

API int mkdir(const char *path, mode_t mode) {
    FIND_REAL(mkdir);
    int status = real(path, mode);
    note_write(path, status == 0);
    return status && errno == EEXIST && seems_removed(path) ? 0 : status;
}

API int symlink(const char *target, const char *path) {
    FIND_REAL(symlink);
    int status = real(target, path);
    note_write(path, status == 0);
    return status;
}

static int network_count;

/* Only an address of this machine can be bound. */
static bool is_own(const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in6 copy = {0};
    memcpy(&copy, address, size < sizeof copy ? size : sizeof copy);
    copy.sin6_port = 0;
    int probe = socket(address->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_foreign = probe >= 0 && bind(probe, (struct sockaddr *)&copy, size) && errno == EADDRNOTAVAIL;
    if (probe >= 0) close(probe);
    return !is_foreign;
}

/* Programs learn their own address by connecting a datagram socket, which sends nothing. */
API int connect(int file, __CONST_SOCKADDR_ARG target, socklen_t size) {
    FIND_REAL(connect);
    const struct sockaddr *address = target.__sockaddr__;
    int type = 0;
    socklen_t type_size = sizeof type;
    char host[NI_MAXHOST];
    if (address && size <= sizeof(struct sockaddr_in6) &&
        (address->sa_family == AF_INET || address->sa_family == AF_INET6) &&
        !getsockopt(file, SOL_SOCKET, SO_TYPE, &type, &type_size) && type == SOCK_STREAM && !is_own(address, size) &&
        !getnameinfo(address, size, host, sizeof host, NULL, 0, NI_NUMERICHOST)) {
        note_with_line("network", host, &network_count);
    }
    return real(file, target, size);
}

static bool is_other_host(const char *name) {
    char own[256] = "";
    struct in6_addr number;
    gethostname(own, sizeof own - 1);
    size_t length = strcspn(name, ".");
    if (length == strcspn(own, ".") && !strncasecmp(name, own, length)) return false;
    return length && !strcasestr(name, "localhost") && !strchr(name, ':') && !inet_pton(AF_INET, name, &number);
}

API int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    FIND_REAL(getaddrinfo);
    if (name && is_other_host(name)) note_with_line("network", name, &network_count);
    return real(name, service, hints, found);
}
