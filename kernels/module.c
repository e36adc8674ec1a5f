// Finds the CUDA module, so that neither program links CUDA and one build runs with or without it.
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "kernels/backend.h"

const Backend *backend_load_cuda(const char **reason) {
    static char message[PATH_MAX + 256];
    char folder[PATH_MAX] = "", path[PATH_MAX + 16];
    *reason = message;
    if (readlink("/proc/self/exe", folder, sizeof folder - 1) > 0)
        *strrchr(folder, '/') = '\0';
    snprintf(path, sizeof path, "%s/qlc-cuda.so", folder);
    if (access(path, F_OK) != 0) {
        snprintf(message, sizeof message, "%s is missing: run make on a machine with nvcc", path);
        return NULL;
    }
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const Backend *backend = module ? dlsym(module, "qlc_backend") : NULL;
    if (backend && backend->version == BACKEND_VERSION)
        return backend;
    snprintf(message, sizeof message, "%s", backend ? "qlc-cuda.so is from another build" : dlerror());
    return NULL;
}
