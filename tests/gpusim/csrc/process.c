/* Settings, counters and other services that belong to no one library. */
#include "gpusim.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

struct counters gpusim_counters;

/* Never cached: a forked rank gets its variables long after this library is loaded. */
long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text && *text ? strtol(text, NULL, 10) : fallback;
}

/* Processes that share GPUSIM_DIR share one simulated machine. */
int open_state_file(const char *name) {
    const char *folder = getenv("GPUSIM_DIR");
    if (!folder) {
        errno = EINVAL;
        die("GPUSIM_DIR");
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_CREAT | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0) die(path);
    return file;
}

bool process_is_alive(pid_t pid) {
    return kill(pid, 0) == 0;
}

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

void die(const char *what) {
    fprintf(stderr, "gpusim: %s: %m\n", what);
    abort();
}
