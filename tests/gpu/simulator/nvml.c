/* As much of libnvidia-ml.so.1 as UCX needs. UCX reads a peer's device memory only on machines
 * with NVLink, and otherwise has the peer write, so tests can ask for either kind. */
#include <stdio.h>
#include <stdlib.h>

#include "boards.h"

#define API __attribute__((visibility("default")))
enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };
enum { NVLINK_LINK_COUNT = 91, UNSIGNED_INT = 1 };

typedef struct {
    unsigned field, scope;
    long long timestamp, latency;
    int type, status;
    unsigned long long value;
} FieldValue;

typedef struct {
    char short_name[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char name[32];
} PciInfo;

static unsigned buses[MOST_DEVICES] = {0xe0, 0xe1, 0xe2, 0xe3};

static int describe_bus(unsigned bus, PciInfo *info) {
    *info = (PciInfo){.bus = bus};
    snprintf(info->short_name, sizeof info->short_name, "0000:%02X:00.0", bus & 0xff);
    snprintf(info->name, sizeof info->name, "00000000:%02X:00.0", bus & 0xff);
    return SUCCESS;
}

API int nvmlInit_v2(void) { return SUCCESS; }

API int nvmlShutdown(void) { return SUCCESS; }

API const char *nvmlErrorString(int status) { return status ? "not simulated" : "success"; }

API int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = board_count();
    return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **device) {
    if (index >= board_count()) return INVALID_ARGUMENT;
    *device = &buses[index];
    return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex(unsigned index, unsigned **device) {
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

API int nvmlDeviceGetPciInfo_v3(unsigned *device, PciInfo *info) {
    return describe_bus(*device, info);
}

API int nvmlDeviceGetFieldValues(unsigned *device, int count, FieldValue *values) {
    for (FieldValue *value = values; value < values + count; value++) {
        value->status = value->field == NVLINK_LINK_COUNT ? SUCCESS : NOT_SUPPORTED;
        value->type = UNSIGNED_INT;
        value->value = atoi(getenv("UCOMM_SIMULATOR_NVLINKS") ?: "0");
    }
    return SUCCESS;
}

API int nvmlDeviceGetNvLinkRemotePciInfo_v2(unsigned *device, unsigned link, PciInfo *info) {
    return describe_bus(*device ^ 1, info);
}

API int nvmlDeviceGetNvLinkRemotePciInfo(unsigned *device, unsigned link, PciInfo *info) {
    return nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link, info);
}

API int nvmlDeviceGetGpuFabricInfo(void) { return NOT_SUPPORTED; }

API int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
