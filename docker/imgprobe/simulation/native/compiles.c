/* Times the real NVRTC. */
#include "simulator.h"

#include <time.h>

enum { NVRTC_INTERNAL_ERROR = 11 };
typedef int Compile(void *program, int count, const char **options);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int compile(Compile *real, const char *library, void *program, int count, const char **options) {
    double began = now();
    int status = real(program, count, options);
    const char *slash = strrchr(library, '/');
    record("compile", "NVRTC\t%s\t%.3f\t%d", slash ? slash + 1 : library, now() - began, status == SUCCESS);
    return status;
}

/* A process may have two NVRTCs, so this takes the one that the caller was linked to. */
API int nvrtcCompileProgram(void *program, int count, const char **options) {
    const char *library = library_at(CALLER);
    void *caller = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    Compile *real = caller ? (Compile *)real_dlsym(caller, "nvrtcCompileProgram") : NULL;
    if (caller) dlclose(caller);
    if (!real || real == nvrtcCompileProgram) real = (Compile *)real_dlsym(RTLD_NEXT, "nvrtcCompileProgram");
    static bool recorded;
    if (!real) return not_simulated("nvrtcCompileProgram", CALLER, &recorded, NVRTC_INTERNAL_ERROR);
    return compile(real, library, program, count, options);
}

static Compile *looked_up;

static int compile_with_looked_up(void *program, int count, const char **options) {
    return compile(looked_up, library_at(CALLER), program, count, options);
}

/* Wraps the first NVRTC that is found through dlsym. Any other runs untimed. */
void *timed_nvrtc(void *real) {
    if (real == (void *)nvrtcCompileProgram) return real_dlsym(RTLD_NEXT, "nvrtcCompileProgram");
    if (!looked_up) looked_up = (Compile *)real;
    return real && real == (void *)looked_up ? (void *)compile_with_looked_up : real;
}
