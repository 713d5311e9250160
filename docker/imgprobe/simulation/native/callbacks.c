/* C functions that call Python, for hooks/cupy_runtime.py. Unlike those of ctypes, they let an exception through. */
#include "simulator.h"

typedef struct {
    void *callable;
    bool returns_object;
    intptr_t on_error;
} Callback;

enum { MOST_CALLBACKS = 96 };
static Callback callbacks[MOST_CALLBACKS];
static void *(*call_function)(void *callable, const char *format, ...);
static long long (*as_number)(void *object);
static void (*release_object)(void *object);

static intptr_t call(const Callback *callback, const Word *arguments) {
    void *result = call_function(callback->callable, "K", (unsigned long long)(uintptr_t)arguments);
    if (callback->returns_object) return (intptr_t)result;
    if (!result) return callback->on_error;
    intptr_t number = as_number(result);
    release_object(result);
    return number;
}

/* The functions are numbered in octal. */
#define EIGHT(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) each(n##5) each(n##6) each(n##7)
#define ALL(each) \
    EIGHT(each, 000) EIGHT(each, 001) EIGHT(each, 002) EIGHT(each, 003) EIGHT(each, 004) EIGHT(each, 005) \
    EIGHT(each, 006) EIGHT(each, 007) EIGHT(each, 010) EIGHT(each, 011) EIGHT(each, 012) EIGHT(each, 013)
#define DEFINE(n) \
    static intptr_t callback_##n(WORDS(Word)) { return call(&callbacks[n], (Word[]){WORDS()}); }
#define LIST(n) callback_##n,
ALL(DEFINE)

/* The callable is given the address of the arguments, each a word. The caller keeps it alive, and holds Python's lock. */
API void *imgtool_callback(void *callable, bool returns_object, intptr_t on_error) {
    static intptr_t (*const functions[MOST_CALLBACKS])(WORDS(Word)) = {ALL(LIST)};
    static int count;
    if (count == MOST_CALLBACKS) return NULL;
    call_function = (__typeof__(call_function))real_dlsym(RTLD_DEFAULT, "PyObject_CallFunction");
    as_number = (__typeof__(as_number))real_dlsym(RTLD_DEFAULT, "PyLong_AsLongLong");
    release_object = (__typeof__(release_object))real_dlsym(RTLD_DEFAULT, "Py_DecRef");
    callbacks[count] = (Callback){callable, returns_object, on_error};
    return (void *)functions[count++];
}
