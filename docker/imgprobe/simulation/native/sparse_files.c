/* Weights that were not computed reach a checkpoint as zeros. Here they become holes, which take no disk. */
#undef _FORTIFY_SOURCE
#include "simulator.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { BLOCK = 4096, SMALLEST_HOLE = 64 << 10 };

/* Returns how many bytes come before the zeros at the end, in whole blocks. */
size_t before_zeros(const char *data, size_t size) {
    static const char zeros[BLOCK];
    size_t head = size / BLOCK * BLOCK;
    if (memcmp(data + head, zeros, size - head)) return size;
    while (head && !memcmp(data + head - BLOCK, zeros, BLOCK)) head -= BLOCK;
    return head;
}

/* Another process may write to a file that is appended to. */
static bool is_at_end(int file) {
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode) || fcntl(file, F_GETFL) & O_APPEND) return false;
    return lseek(file, 0, SEEK_CUR) == status.st_size;
}

API ssize_t write(int file, const void *data, size_t size) {
    FIND_REAL(write);
    if (size < SMALLEST_HOLE || !is_at_end(file)) return real(file, data, size);
    size_t head = before_zeros(data, size);
    if (size - head < SMALLEST_HOLE) return real(file, data, size);
    ssize_t written = real(file, data, head);
    if (written != (ssize_t)head) return written;
    off_t end = lseek(file, 0, SEEK_CUR) + (size - head);
    if (ftruncate(file, end)) return head ? written : -1;
    lseek(file, end, SEEK_SET);
    return size;
}

/* C++'s streams write their own buffer and a large block with this. */
API ssize_t writev(int file, const struct iovec *parts, int count) {
    FIND_REAL(writev);
    if (count != 2 || parts[1].iov_len < SMALLEST_HOLE || !is_at_end(file)) return real(file, parts, count);
    ssize_t first = real(file, parts, 1);
    if (first != (ssize_t)parts[0].iov_len) return first;
    ssize_t second = write(file, parts[1].iov_base, parts[1].iov_len);
    return second >= 0 ? first + second : first ? first : -1;
}
