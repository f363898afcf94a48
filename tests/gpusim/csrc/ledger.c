/* How many bytes each process holds on each GPU, in a file that all of them share. */
#include "gpusim.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static int lock_and_load(struct ledger *ledger) {
    /* flock() belongs to the open file, so opening anew excludes this process's threads too. */
    int file = open_state_file("ledger");
    while (flock(file, LOCK_EX) != 0) {
        if (errno != EINTR) die("locking the ledger");
    }
    memset(ledger, 0, sizeof *ledger);
    if (pread(file, ledger, sizeof *ledger, 0) < 0) die("reading the ledger");

    /* A driver takes back a process's memory however it ends. */
    for (int i = 0; i < MAX_PROCESSES; i++) {
        struct account *account = &ledger->accounts[i];
        if (account->pid && !process_is_alive(account->pid)) *account = (struct account){0};
    }
    return file;
}

static void unlock(int file) {
    /* Closing is not enough if another thread has forked since the file was opened. */
    flock(file, LOCK_UN);
    close(file);
}

static long total_on(const struct ledger *ledger, int gpu) {
    long total = 0;
    for (int i = 0; i < MAX_PROCESSES; i++) total += ledger->accounts[i].bytes[gpu];
    return total;
}

static struct account *find_account(struct ledger *ledger, pid_t pid) {
    for (int i = 0; i < MAX_PROCESSES; i++) {
        if (ledger->accounts[i].pid == pid) return &ledger->accounts[i];
    }
    return NULL;
}

/* Returns false, and charges nothing, if the GPU has no room. */
bool ledger_charge(int gpu, long bytes) {
    struct ledger ledger;
    int file = lock_and_load(&ledger);
    struct account *account = find_account(&ledger, getpid());
    if (!account) account = find_account(&ledger, 0);

    bool fits = account && bytes <= gpu_capacity() - total_on(&ledger, gpu);
    if (fits) {
        account->pid = getpid();
        account->bytes[gpu] += bytes;
        if (pwrite(file, &ledger, sizeof ledger, 0) != sizeof ledger) die("writing the ledger");
    }
    unlock(file);
    return fits;
}

void ledger_refund(int gpu, long bytes) {
    ledger_charge(gpu, -bytes);
}

void ledger_read(struct ledger *ledger) {
    unlock(lock_and_load(ledger));
}

long gpu_capacity(void) {
    return setting("GPUSIM_MIB", 8192) * MIB;
}

long gpu_bytes_used(int gpu) {
    struct ledger ledger;
    ledger_read(&ledger);
    return total_on(&ledger, gpu);
}
