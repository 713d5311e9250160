/* The simulated devices, and which of them CUDA_VISIBLE_DEVICES leaves. */
#include "simulator.h"

#include <limits.h>

__thread int current_device;

static Device devices[MAX_DEVICES];
static int installed, visible, visible_indexes[MAX_DEVICES];

static void read_devices(void) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/devices", scratch_folder());
    FILE *file = fopen(path, "rbe");
    if (!file) return;
    installed = fread(devices, sizeof *devices, MAX_DEVICES, file);
    fclose(file);
}

int installed_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_devices);
    return installed;
}

const Device *installed_device(int index) { return index >= 0 && index < installed_count() ? &devices[index] : NULL; }

/* The devices are all of one model. */
const Device *gpu(void) {
    installed_count();
    return devices;
}

static int index_named(const char *word) {
    char *end;
    long number = strtol(word, &end, 10);
    if (end != word) return number < installed_count() ? number : -1;
    for (int index = 0; index < installed_count(); index++) {
        if (!strncmp(devices[index].uuid_text, word, strlen(word))) return index;
    }
    return -1;
}

/* As in the driver, the list ends at its first invalid entry. */
static void read_visible(void) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (!setting) {
        for (; visible < installed_count(); visible++) visible_indexes[visible] = visible;
        return;
    }
    char *words = strdup(setting), *rest;
    for (char *word = strtok_r(words, ",", &rest); word && visible < MAX_DEVICES; word = strtok_r(NULL, ",", &rest)) {
        int index = index_named(word);
        if (index < 0) break;
        visible_indexes[visible++] = index;
    }
    free(words);
}

int visible_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_visible);
    return visible;
}

const Device *visible_device(int ordinal) {
    return ordinal >= 0 && ordinal < visible_count() ? &devices[visible_indexes[ordinal]] : NULL;
}
