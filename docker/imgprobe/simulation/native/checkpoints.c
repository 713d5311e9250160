/* A simulated job's weights are made up, so it may not replace or delete a checkpoint that was there before it.

   What it writes to such a file goes to NAME.simulated, and it reads that back from then on. The real file is never
   moved, so nothing has to be put back after a job that was killed. */
#undef _FORTIFY_SOURCE
#include "simulator.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_FOLDERS = 64 };

static const char SUFFIX[] = ".simulated";
static const char *const FILE_NAMES[] = {
    "*.pt", "*.pth", "*.bin", "*.ckpt", "*.safetensors", "*.distcp", "*.nemo", "*.gguf", ".metadata", "latest",
    "latest_*",
    /* A job may rename the last checkpoint to model.pt.old, and delete that once it has saved the next. */
    "*.pt.*", "*.pth.*", "*.bin.*", "*.ckpt.*", "*.safetensors.*", NULL,
};
static const char *const FOLDER_NAMES[] = {"*checkpoint*", "*ckpt*", "iter_[0-9]*", "*step[-_0-9]*[0-9]", NULL};

static bool has_spared_a_file;
/* The job removed these as far as it knows, and may make them again. */
static struct stat spared_folders[MOST_FOLDERS];
static unsigned spared_count;

static bool matches(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, 0)) patterns++;
    return *patterns;
}

static bool is_from_before(const struct stat *file) {
    static struct timespec start;
    if (!start.tv_sec) {
        char path[PATH_MAX];
        struct stat first_file;
        snprintf(path, sizeof path, "%s/devices", scratch_folder());
        if (stat(path, &first_file)) return false;
        start = first_file.st_mtim;
    }
    struct timespec written = file->st_mtim;
    return written.tv_sec < start.tv_sec || (written.tv_sec == start.tv_sec && written.tv_nsec <= start.tv_nsec);
}

/* Only a path's last two parts count, since a whole project may lie below a folder with such a name. */
static bool is_named_as_checkpoint(int folder, const char *path) {
    char whole[2 * PATH_MAX] = "", link[32];
    if (path[0] != '/' && folder != AT_FDCWD) {
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
        if (readlink(link, whole, PATH_MAX) < 0) return false;
    }
    snprintf(whole + strlen(whole), PATH_MAX, "/%s", path);
    char *name = strrchr(whole, '/');
    *name++ = '\0';
    const char *parent = strrchr(whole, '/');
    if (strstr(name, SUFFIX) || strstr(name, ".lock")) return false;
    return matches(name, FILE_NAMES) || (parent && matches(parent + 1, FOLDER_NAMES));
}

static bool is_real_checkpoint(int folder, const char *path, struct stat *status) {
    int saved = errno;
    bool is_real = scratch_folder()[0] && is_named_as_checkpoint(folder, path) && !fstatat(folder, path, status, 0) &&
                   S_ISREG(status->st_mode) && status->st_size && is_from_before(status);
    errno = saved;
    return is_real;
}

static const char *beside(const char *path, char *other) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    snprintf(other, PATH_MAX, "%.*s%s", (int)length, path, SUFFIX);
    return other;
}

static void note_spared(const char *path) {
    static int count;
    has_spared_a_file = true;
    note_with_line("checkpoint", path, &count);
}

const char *path_to_open(int folder, const char *path, bool replaces, char *other) {
    struct stat status;
    if (!path || !is_real_checkpoint(folder, path, &status)) return path;
    beside(path, other);
    if (replaces) {
        note_spared(path);
        return other;
    }
    int saved = errno;
    bool was_written = !fstatat(folder, other, &status, 0) && !is_from_before(&status);
    errno = saved;
    return was_written ? other : path;
}

/* This is for a library that writes without the C library's functions. */
API bool imgtool_spares(const char *path) {
    char other[PATH_MAX];
    return path_to_open(AT_FDCWD, path, true, other) != path;
}

static bool is_spared_folder(int folder, const char *path) {
    struct stat status;
    int saved = errno;
    bool exists = spared_count && !fstatat(folder, path, &status, 0);
    errno = saved;
    for (unsigned index = 0; exists && index < spared_count && index < MOST_FOLDERS; index++) {
        if (spared_folders[index].st_ino == status.st_ino && spared_folders[index].st_dev == status.st_dev) return true;
    }
    return false;
}

bool seems_removed(const char *path) { return is_spared_folder(AT_FDCWD, path); }

API int unlinkat(int folder, const char *path, int flags) {
    FIND_REAL(unlinkat);
    struct stat status;
    char other[PATH_MAX];
    if (flags & AT_REMOVEDIR) {
        int result = real(folder, path, flags);
        if (!result || errno != ENOTEMPTY || !has_spared_a_file || fstatat(folder, path, &status, 0)) return result;
        spared_folders[__atomic_fetch_add(&spared_count, 1, __ATOMIC_RELAXED) % MOST_FOLDERS] = status;
        return 0;
    }
    if (!is_real_checkpoint(folder, path, &status)) return real(folder, path, flags);
    /* A link such as last.ckpt is made again at once, and removing it loses no weights. */
    if (!fstatat(folder, path, &status, AT_SYMLINK_NOFOLLOW) && S_ISLNK(status.st_mode)) {
        return real(folder, path, flags);
    }
    note_spared(path);
    real(folder, beside(path, other), flags);
    return 0;
}

API int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }

API int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

API int remove(const char *path) { return unlink(path) ? (errno == EISDIR ? rmdir(path) : -1) : 0; }

static const char *path_to_rename_to(int folder, const char *path, char *other) {
    return is_spared_folder(folder, path) ? beside(path, other) : path_to_open(folder, path, true, other);
}

API int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    FIND_REAL(renameat);
    char written[PATH_MAX], other[PATH_MAX];
    from = path_to_open(from_folder, from, false, written);
    return real(from_folder, from, to_folder, path_to_rename_to(to_folder, to, other));
}

API int rename(const char *from, const char *to) { return renameat(AT_FDCWD, from, AT_FDCWD, to); }
