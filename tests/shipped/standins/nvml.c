/* A stand-in libnvidia-ml.so.1 for H100s, which the unchanged image loads as it would a driver.
 *
 * It is written from nvml.h, and has only the calls that the agent cannot do without. The simulator
 * in reslice.sandbox.driver has the rest, but cannot be loaded from a host's folder.
 *
 * All processes share one file, ROOT/dev/gpus/state, where ROOT/usr/lib/ARCH holds this library.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <nvml.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define MIB (1ULL << 20)
#define LEN(a) (sizeof(a) / sizeof *(a))
#define EACH(p, a) for (__typeof__(&(a)[0]) p = (a); p < (a) + LEN(a); p++)
#define TRY(e) do { nvmlReturn_t error_ = (e); if (error_) return error_; } while (0)
#define NEED(condition, error) do { if (!(condition)) return NVML_ERROR_##error; } while (0)
#define PUT(out, ...) do { *(out) = (__VA_ARGS__); return NVML_SUCCESS; } while (0)

typedef nvmlReturn_t ret_t;

/* ---- Hardware ---- */

static const struct profile {
    const char *name;
    unsigned which, id; /* The NVML_GPU_INSTANCE_PROFILE_* value, and the ID that other calls take. */
    unsigned slices, max, mib, sms, engines, ofa, size;
    const char *starts;
} PROFILES[] = {
#define P(x) NVML_GPU_INSTANCE_PROFILE_##x
    {"1g.10gb",    P(1_SLICE),      19, 1, 7,  9984,  16, 1, 0, 1, "0123456"},
    {"1g.10gb+me", P(1_SLICE_REV1), 20, 1, 1,  9984,  16, 1, 1, 1, "0123456"},
    {"1g.20gb",    P(1_SLICE_REV2), 15, 1, 4, 20096,  26, 1, 0, 2, "0246"},
    {"2g.20gb",    P(2_SLICE),      14, 2, 3, 20096,  32, 2, 0, 2, "024"},
    {"3g.40gb",    P(3_SLICE),       9, 3, 2, 40448,  60, 3, 0, 4, "04"},
    {"4g.40gb",    P(4_SLICE),       5, 4, 1, 40448,  64, 4, 0, 4, "0"},
    {"7g.80gb",    P(7_SLICE),       0, 7, 1, 81152, 132, 7, 1, 8, "0"},
};

/* ---- State ---- */

/* A GPU instance. Its serial is 0 in an empty slot, and is never used again. */
struct gi { unsigned serial, id, profile, start, has_ci; };
struct gpu { unsigned index, mig; struct gi gis[7]; };
struct state { unsigned count, changes, xids, xid, xid_gpu; struct gpu gpus[4]; };
#define INSTANCES(gi, gpu) EACH(gi, (gpu)->gis) if (gi->serial)

/* Held open, so that a loaded library goes on answering when its root is unmounted. */
static int folder = -1;

__attribute__((constructor)) static void find_folder(void) {
    Dl_info library;
    char path[PATH_MAX];
    dladdr(find_folder, &library);
    snprintf(path, sizeof path, "%s/../../../dev/gpus", dirname(strdupa(library.dli_fname)));
    folder = open(path, O_DIRECTORY | O_CLOEXEC);
}

struct call { int file; bool writes; struct state s; struct gpu *gpu; struct gi *gi; };

static ret_t begin(struct call *c) {
    c->file = openat(folder, "state", O_RDWR | O_CLOEXEC);
    NEED(c->file >= 0, DRIVER_NOT_LOADED);
    while (flock(c->file, LOCK_EX)) {}
    NEED(pread(c->file, &c->s, sizeof c->s, 0) >= 0, OPERATING_SYSTEM);
    return NVML_SUCCESS;
}

static void end(struct call *c) {
    if (c->file < 0) return;
    if (c->writes && pwrite(c->file, &c->s, sizeof c->s, 0) != sizeof c->s) abort();
    flock(c->file, LOCK_UN); /* A forked child may share the descriptor. */
    close(c->file);
}

/* A handle holds a kind, a GPU's index and a serial. It is never dereferenced. */
enum kind { GPU = 1, MIG = 2, GI = 4, CI = 8 };

static void *handle(enum kind kind, const struct gpu *gpu, const struct gi *gi) {
    return (void *)((uint64_t)kind << 40 | (uint64_t)gpu->index << 32 | (gi ? gi->serial : 0));
}

static ret_t resolve(struct call *c, const void *h, unsigned kinds) {
    unsigned kind = (uint64_t)h >> 40, index = (uint64_t)h >> 32 & 0xFF;
    NEED(kind & kinds && index < c->s.count, INVALID_ARGUMENT);
    c->gpu = &c->s.gpus[index];
    INSTANCES(gi, c->gpu) if (h == handle(kind, c->gpu, gi)) c->gi = gi;
    NEED(kind == GPU || (c->gi && (kind == GI || c->gi->has_ci)), INVALID_ARGUMENT);
    return NVML_SUCCESS;
}

/* Each declares `c`, which holds the lock until the function returns. Refused changes count too. */
#define CALL() struct call c __attribute__((cleanup(end))) = {0}; TRY(begin(&c))
#define QUERY(h, kinds) CALL(); TRY(resolve(&c, h, kinds))
#define CHANGE(h, kinds) CALL(); c.writes = true; c.s.changes++; TRY(resolve(&c, h, kinds))

/* Not the index, so that code which confuses the two gives a pod the wrong node. GPUs come in pairs. */
static unsigned minor_of(const struct gpu *gpu) { return gpu->index ^ 1; }

static void uuid_of(const struct gpu *gpu, const struct gi *gi, char *out, unsigned length) {
    snprintf(out, length, "%s-5eed0000-0000-5000-8000-%06x%06x", gi ? "MIG" : "GPU", gpu->index,
             gi ? gi->id : 0);
}

/* ---- The library and its devices ---- */

ret_t nvmlInitWithFlags(unsigned flags) { CALL(); return NVML_SUCCESS; }
ret_t nvmlShutdown(void) { return NVML_SUCCESS; }
const char *nvmlErrorString(ret_t error) { return "Error of the stand-in driver"; }
ret_t nvmlDeviceGetCount_v2(unsigned *out) { CALL(); PUT(out, c.s.count); }

ret_t nvmlSystemGetDriverVersion(char *out, unsigned length) {
    snprintf(out, length, "%s", DRIVER_VERSION);
    return NVML_SUCCESS;
}

ret_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    CALL();
    NEED(index < c.s.count, INVALID_ARGUMENT);
    PUT(out, handle(GPU, &c.s.gpus[index], NULL));
}

ret_t nvmlDeviceGetName(nvmlDevice_t d, char *out, unsigned length) {
    snprintf(out, length, "NVIDIA H100 80GB HBM3");
    return NVML_SUCCESS;
}

ret_t nvmlDeviceGetUUID(nvmlDevice_t d, char *out, unsigned length) {
    QUERY(d, GPU | MIG);
    uuid_of(c.gpu, c.gi, out, length);
    return NVML_SUCCESS;
}

ret_t nvmlDeviceGetMinorNumber(nvmlDevice_t d, unsigned *out) { QUERY(d, GPU); PUT(out, minor_of(c.gpu)); }
ret_t nvmlDeviceGetArchitecture(nvmlDevice_t d, unsigned *out) { PUT(out, NVML_DEVICE_ARCH_HOPPER); }

ret_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t d, nvmlPciInfo_t *out) {
    QUERY(d, GPU);
    *out = (nvmlPciInfo_t){.bus = 0x1A + c.gpu->index, .pciDeviceId = 0x233010DE};
    snprintf(out->busId, sizeof out->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, out->bus, 0);
    return NVML_SUCCESS;
}

ret_t nvmlDeviceGetMemoryInfo(nvmlDevice_t d, nvmlMemory_t *out) {
    QUERY(d, GPU | MIG);
    unsigned long long total = (c.gi ? PROFILES[c.gi->profile].mib : 81559) * MIB;
    PUT(out, (nvmlMemory_t){.total = total, .free = total});
}

#define NO_PROCESSES(name) \
    ret_t name(nvmlDevice_t d, unsigned *count, nvmlProcessInfo_t *out) { QUERY(d, GPU | MIG); PUT(count, 0); }
NO_PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3)
NO_PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3)
NO_PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3)

/* ---- MIG mode ---- */

ret_t nvmlDeviceGetMigMode(nvmlDevice_t d, unsigned *current, unsigned *pending) {
    QUERY(d, GPU);
    PUT(current, *pending = c.gpu->mig);
}

ret_t nvmlDeviceSetMigMode(nvmlDevice_t d, unsigned mode, ret_t *activation) {
    CHANGE(d, GPU);
    INSTANCES(gi, c.gpu) NEED(mode, IN_USE);
    c.gpu->mig = mode;
    PUT(activation, NVML_SUCCESS);
}

/* ---- GPU instances ---- */

#define FIND_PROFILE(field, value, error) \
    const struct profile *p = NULL; \
    EACH(each, PROFILES) if (each->field == (value)) p = each; \
    NEED(p, error)
#define GI_FIELDS(p) \
    .id = p->id, .sliceCount = p->slices, .instanceCount = p->max, .multiprocessorCount = p->sms, \
    .copyEngineCount = p->engines, .decoderCount = p->engines, .jpegCount = p->engines, \
    .ofaCount = p->ofa, .memorySizeMB = p->mib

ret_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t d, unsigned which, nvmlGpuInstanceProfileInfo_t *out) {
    FIND_PROFILE(which, which, NOT_SUPPORTED);
    PUT(out, (nvmlGpuInstanceProfileInfo_t){GI_FIELDS(p)});
}

ret_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t d, unsigned which, nvmlGpuInstanceProfileInfo_v2_t *out) {
    QUERY(d, GPU);
    FIND_PROFILE(which, which, NOT_SUPPORTED);
    NEED(c.gpu->mig, NOT_SUPPORTED);
    NEED(out->version == nvmlGpuInstanceProfileInfo_v2, INVALID_ARGUMENT);
    *out = (nvmlGpuInstanceProfileInfo_v2_t){.version = out->version, GI_FIELDS(p)};
    snprintf(out->name, sizeof out->name, "MIG %s", p->name);
    return NVML_SUCCESS;
}

ret_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t d, unsigned id,
                                                    nvmlGpuInstancePlacement_t *out, unsigned *count) {
    FIND_PROFILE(id, id, INVALID_ARGUMENT);
    for (const char *start = p->starts; out && *start; start++)
        *out++ = (nvmlGpuInstancePlacement_t){*start - '0', p->size};
    PUT(count, strlen(p->starts));
}

ret_t nvmlDeviceGetGpuInstances(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *out, unsigned *count) {
    QUERY(d, GPU);
    NEED(c.gpu->mig, NOT_SUPPORTED);
    unsigned found = 0;
    INSTANCES(gi, c.gpu) if (PROFILES[gi->profile].id == id) out[found++] = handle(GI, c.gpu, gi);
    PUT(count, found);
}

ret_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gi, nvmlGpuInstanceInfo_t *out) {
    QUERY(gi, GI);
    const struct profile *p = &PROFILES[c.gi->profile];
    PUT(out, (nvmlGpuInstanceInfo_t){handle(GPU, c.gpu, NULL), c.gi->id, p->id, {c.gi->start, p->size}});
}

ret_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t d, unsigned id,
                                               const nvmlGpuInstancePlacement_t *at, nvmlGpuInstance_t *out) {
    CHANGE(d, GPU);
    FIND_PROFILE(id, id, INVALID_ARGUMENT);
    NEED(c.gpu->mig, NOT_SUPPORTED);
    NEED(at->size == p->size && at->start < 8 && strchr(p->starts, '0' + at->start), INVALID_ARGUMENT);
    INSTANCES(gi, c.gpu)
        NEED(gi->start + PROFILES[gi->profile].size <= at->start || at->start + at->size <= gi->start,
             INSUFFICIENT_RESOURCES);
    EACH(gi, c.gpu->gis) if (!gi->serial) {
        /* IDs number a binary tree over the eight memory slices. */
        *gi = (struct gi){c.s.changes, (8 + at->start) / p->size - 1, p - PROFILES, at->start};
        PUT(out, handle(GI, c.gpu, gi));
    }
    return NVML_ERROR_INSUFFICIENT_RESOURCES;
}

ret_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t gi) {
    CHANGE(gi, GI);
    NEED(!c.gi->has_ci, IN_USE);
    PUT(&c.gi->serial, 0);
}

/* ---- Compute instances: only the one that fills its GPU instance ---- */

static bool fills(const struct gi *gi, unsigned id) {
    static const unsigned SLICES[] = {1, 2, 3, 4, 7};
    return id < LEN(SLICES) && SLICES[id] == PROFILES[gi->profile].slices;
}

#define CI_FIELDS(p) .id = id, .sliceCount = (p).slices, .instanceCount = 1, .multiprocessorCount = (p).sms

ret_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t gi, unsigned id, unsigned engines,
                                                   nvmlComputeInstanceProfileInfo_t *out) {
    QUERY(gi, GI);
    NEED(fills(c.gi, id), NOT_SUPPORTED);
    PUT(out, (nvmlComputeInstanceProfileInfo_t){CI_FIELDS(PROFILES[c.gi->profile])});
}

ret_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t gi, unsigned id, unsigned engines,
                                                    nvmlComputeInstanceProfileInfo_v2_t *out) {
    QUERY(gi, GI);
    NEED(fills(c.gi, id), NOT_SUPPORTED);
    PUT(out, (nvmlComputeInstanceProfileInfo_v2_t){.version = out->version, CI_FIELDS(PROFILES[c.gi->profile])});
}

ret_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *out,
                                         unsigned *count) {
    QUERY(gi, GI);
    NEED(fills(c.gi, id), NOT_SUPPORTED);
    if (c.gi->has_ci) *out = handle(CI, c.gpu, c.gi);
    PUT(count, c.gi->has_ci);
}

ret_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *out) {
    CHANGE(gi, GI);
    NEED(fills(c.gi, id), NOT_SUPPORTED);
    NEED(!c.gi->has_ci, INSUFFICIENT_RESOURCES);
    c.gi->has_ci = true;
    PUT(out, handle(CI, c.gpu, c.gi));
}

ret_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t ci) { CHANGE(ci, CI); PUT(&c.gi->has_ci, false); }

/* ---- MIG devices ---- */

ret_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t d, unsigned *out) { QUERY(d, MIG); PUT(out, c.gi->id); }
ret_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t d, unsigned *out) { QUERY(d, MIG); PUT(out, 0); }
ret_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t d, unsigned *out) { QUERY(d, GPU); PUT(out, c.gpu->mig ? 7 : 0); }

ret_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t d, unsigned index, nvmlDevice_t *out) {
    QUERY(d, GPU);
    NEED(index < LEN(c.gpu->gis), INVALID_ARGUMENT);
    NEED(c.gpu->gis[index].has_ci, NOT_FOUND);
    PUT(out, handle(MIG, c.gpu, &c.gpu->gis[index]));
}

/* ---- Events. A set is the number of XIDs that it has seen, so it never gets an earlier one. ---- */

ret_t nvmlDeviceRegisterEvents(nvmlDevice_t d, unsigned long long types, nvmlEventSet_t set) { return NVML_SUCCESS; }
ret_t nvmlEventSetFree(nvmlEventSet_t set) { free(set); return NVML_SUCCESS; }

ret_t nvmlEventSetCreate(nvmlEventSet_t *out) {
    CALL();
    unsigned *seen = malloc(sizeof *seen);
    *seen = c.s.xids;
    PUT(out, (nvmlEventSet_t)seen);
}

ret_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned timeout_ms) {
    usleep(timeout_ms * 1000);
    CALL();
    unsigned *seen = (unsigned *)set;
    NEED(*seen < c.s.xids, TIMEOUT);
    *seen = c.s.xids;
    nvmlDevice_t gpu = handle(GPU, &c.s.gpus[c.s.xid_gpu], NULL);
    PUT(out, (nvmlEventData_t){gpu, nvmlEventTypeXidCriticalError, c.s.xid, UINT_MAX, UINT_MAX});
}

/* ---- Not NVML: what driver.py calls ---- */

ret_t addGpu(unsigned mig) {
    CALL();
    NEED(c.s.count < LEN(c.s.gpus), INSUFFICIENT_RESOURCES);
    c.s.gpus[c.s.count] = (struct gpu){c.s.count, mig};
    c.s.count++;
    PUT(&c.writes, true);
}

ret_t raiseXid(unsigned gpu, unsigned xid) {
    CALL();
    c.s.xids++, c.s.xid = xid, c.s.xid_gpu = gpu;
    PUT(&c.writes, true);
}

/* Writes the number of changes, then a line for each GPU without MIG and each GPU instance. */
ret_t describe(char *out) {
    CALL();
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    out += sprintf(out, "%u\n", c.s.changes);
    for (struct gpu *gpu = c.s.gpus; gpu < c.s.gpus + c.s.count; gpu++) {
        uuid_of(gpu, NULL, uuid, sizeof uuid);
        if (!gpu->mig) out += sprintf(out, "%s whole %u %u\n", uuid, gpu->index, minor_of(gpu));
        INSTANCES(gi, gpu) {
            uuid_of(gpu, gi, uuid, sizeof uuid);
            out += sprintf(out, "%s %s%s %u %u %u %u\n", uuid, PROFILES[gi->profile].name,
                           gi->has_ci ? "" : "(incomplete)", gpu->index, minor_of(gpu), gi->id, gi->serial);
        }
    }
    return NVML_SUCCESS;
}
