/* A stand-in for libnvidia-ml.so.1. Every call reads the file that $TEST_GPUS names:
 *
 *   init ERROR                             nvmlInitWithFlags fails with this code
 *   hang                                   calls do not return while this line is there
 *   crash                                  calls abort
 *   gpu BUS UUID TOTAL USED MIG MODE ERROR BUSY
 *                                          ERROR is what asking for its handle returns; BUSY is a
 *                                          percentage; on bus 99 its name is not UTF-8
 *   compute PID BYTES, graphics PID BYTES  processes of the last GPU; -1 bytes is "not available"
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, TOO_SMALL = 7, MOST = 16 };

struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
struct list { unsigned count; struct process items[MOST]; };
struct pci { char old_id[16]; unsigned domain, bus, device, ids[2]; char id[32]; };

static struct gpu {
    unsigned bus, mig, mode, error, busy;
    char uuid[96];
    unsigned long long total, used;
    struct list compute, graphics;
} gpus[MOST];
static unsigned count;
static int init_error, is_initialized;

static void load(void) {
    for (int hangs = 1; hangs; usleep(hangs * 20000)) {
        FILE *file = fopen(getenv("TEST_GPUS"), "r");
        char line[256], kind[16];
        long long bytes;
        unsigned pid;
        memset(gpus, 0, sizeof gpus);
        hangs = count = init_error = 0;
        while (fgets(line, sizeof line, file)) {
            struct gpu *g = &gpus[count];
            if (!strcmp(line, "crash\n")) _exit(139);
            hangs |= !strcmp(line, "hang\n");
            sscanf(line, "init %d", &init_error);
            if (sscanf(line, "gpu %u %95s %llu %llu %u %u %u %u", &g->bus, g->uuid, &g->total,
                       &g->used, &g->mig, &g->mode, &g->error, &g->busy) == 8) {
                count++;
            } else if (sscanf(line, "%15s %u %lld", kind, &pid, &bytes) == 3) {
                struct list *list = *kind == 'c' ? &g[-1].compute : &g[-1].graphics;
                list->items[list->count++] = (struct process){pid, bytes, -1, -1};
            }
        }
        fclose(file);
    }
}

#define ENTER() if (!is_initialized) return UNINITIALIZED; load()

int nvmlInitWithFlags(unsigned flags) {
    char woken[4096];
    snprintf(woken, sizeof woken, "%s.woken", getenv("TEST_GPUS"));
    close(open(woken, O_WRONLY | O_CREAT, 0666));
    load();
    is_initialized = !init_error;
    return init_error;
}

int nvmlDeviceGetCount_v2(unsigned *result) { ENTER(); *result = count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **handle) {
    ENTER();
    *handle = &gpus[index];
    return index < count ? gpus[index].error : INVALID;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) {
    ENTER();
    return snprintf(text, size, "%s", gpu->uuid) < size ? OK : TOO_SMALL;
}

int nvmlDeviceGetName(struct gpu *gpu, char *text, unsigned size) {
    ENTER();
    return snprintf(text, size, gpu->bus == 99 ? "\xf8" : "Stand-in") < size ? OK : TOO_SMALL;
}

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci *pci) {
    ENTER();
    *pci = (struct pci){.bus = gpu->bus};
    return OK;
}

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *now, unsigned *pending) {
    ENTER();
    *now = *pending = gpu->mig;
    return gpu->mig ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeMode(struct gpu *gpu, unsigned *mode) { ENTER(); *mode = gpu->mode; return OK; }

int nvmlDeviceGetMemoryInfo(struct gpu *gpu, unsigned long long memory[3]) {
    ENTER();
    memory[0] = gpu->total, memory[1] = gpu->total - gpu->used, memory[2] = gpu->used;
    return gpu->mig ? NO_PERMISSION : gpu->total ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned rates[2]) {
    ENTER();
    rates[0] = rates[1] = gpu->busy;
    return OK;
}

static int copy(struct list *list, unsigned *room, struct process *result) {
    int fits = list->count <= *room;
    if (fits && list->count) memcpy(result, list->items, list->count * sizeof *result);
    *room = list->count;
    return fits ? OK : TOO_SMALL;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *room, struct process *result) {
    ENTER();
    return gpu->mig ? NO_PERMISSION : copy(&gpu->compute, room, result);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(struct gpu *gpu, unsigned *room, struct process *result) {
    ENTER();
    return gpu->mig ? NO_PERMISSION : copy(&gpu->graphics, room, result);
}
