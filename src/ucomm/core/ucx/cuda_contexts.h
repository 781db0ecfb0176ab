/* Hides the calling thread's CUDA contexts from UCX while it maps host memory.
 *
 * If a context is current, UCX pins the memory in it. Unpinning later fails on a thread without
 * that context. The driver would then go on using the old pages for whatever is next allocated
 * at that address. */
#ifndef UCOMM_CUDA_CONTEXTS_H
#define UCOMM_CUDA_CONTEXTS_H

#include <dlfcn.h>
#include <stddef.h>

enum { MAX_HIDDEN_CONTEXTS = 16 };

/* The contexts that were popped, in order to push them again. */
typedef struct {
    int (*push)(void *context);
    int count;
    void *contexts[MAX_HIDDEN_CONTEXTS];
} HiddenContexts;

static inline void hide_cuda_contexts(HiddenContexts *hidden)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    hidden->count = 0;
    if (driver == NULL) {
        return;
    }
    int (*get)(void **) = (int (*)(void **))dlsym(driver, "cuCtxGetCurrent");
    int (*pop)(void **) = (int (*)(void **))dlsym(driver, "cuCtxPopCurrent_v2");
    hidden->push = (int (*)(void *))dlsym(driver, "cuCtxPushCurrent_v2");
    void *current = NULL;
    while (get && pop && hidden->push && hidden->count < MAX_HIDDEN_CONTEXTS &&
           get(&current) == 0 && current != NULL && pop(&hidden->contexts[hidden->count]) == 0) {
        hidden->count++;
    }
    dlclose(driver);
}

static inline void restore_cuda_contexts(HiddenContexts *hidden)
{
    while (hidden->count > 0) {
        hidden->push(hidden->contexts[--hidden->count]);
    }
}

#endif
