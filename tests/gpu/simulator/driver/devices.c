/* The devices, and which of them CUDA_VISIBLE_DEVICES shows. */
#include "driver.h"

enum { PCI_BUS_ID = 33, ATTRIBUTE_COUNT = 160 };

static const char *const uuids[MOST_DEVICES] = {
    "GPU-a0c0ffee-0000-4000-8000-000000000000",
    "GPU-b1c0ffee-1111-4111-8111-111111111111",
    "GPU-c2c0ffee-2222-4222-8222-222222222222",
    "GPU-d3c0ffee-3333-4333-8333-333333333333",
};

static const int attributes[ATTRIBUTE_COUNT] = {
    [1] = 1024,                                 /* MAX_THREADS_PER_BLOCK */
    [2] = 1024,       [3] = 1024,  [4] = 64,    /* MAX_BLOCK_DIM */
    [5] = 2147483647, [6] = 65535, [7] = 65535, /* MAX_GRID_DIM */
    [10] = 32,                                  /* WARP_SIZE */
    [16] = 2,                                   /* MULTIPROCESSOR_COUNT */
    [19] = 1,                                   /* CAN_MAP_HOST_MEMORY */
    [31] = 1,                                   /* CONCURRENT_KERNELS */
    [39] = 2048,                                /* MAX_THREADS_PER_MULTIPROCESSOR */
    [40] = 2,                                   /* ASYNC_ENGINE_COUNT */
    [41] = 1,                                   /* UNIFIED_ADDRESSING */
    [75] = 9,         [76] = 0,                 /* COMPUTE_CAPABILITY */
    [78] = 1,                                   /* STREAM_PRIORITIES_SUPPORTED */
    [83] = 1,                                   /* MANAGED_MEMORY */
    [89] = 1,                                   /* CONCURRENT_MANAGED_ACCESS */
    [91] = 1,                                   /* CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM */
    [99] = 1,                                   /* HOST_REGISTER_SUPPORTED */
    [106] = 32,                                 /* MAX_BLOCKS_PER_MULTIPROCESSOR */
    [115] = 1,                                  /* MEMORY_POOLS_SUPPORTED */
    [122] = 1,                                  /* CAN_USE_64_BIT_STREAM_MEM_OPS */
    [123] = 1,                                  /* CAN_USE_STREAM_WAIT_VALUE_NOR */
};

int device_count;
size_t memory_limits[MOST_DEVICES] = {[0 ... MOST_DEVICES - 1] = DEVICE_BYTES};
int boards[MOST_DEVICES];

static int board_named(const char *name, size_t length) {
    for (int board = 0; board < board_count(); board++)
        if ((length == 1 && *name == '0' + board) ||
            (length > strlen("GPU-") && !strncmp(name, uuids[board], length)))
            return board;
    return -1;
}

static Status read_visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3";
    for (;;) {
        size_t length = strcspn(list, ",");
        int board = board_named(list, length);
        if (board < 0) break; /* an invalid entry ends the list */
        for (int device = 0; device < device_count; device++)
            REQUIRE(boards[device] != board, INVALID_DEVICE);
        boards[device_count++] = board;
        list += length + (list[length] == ',');
    }
    return device_count ? SUCCESS : NO_DEVICE;
}

/* The variable is read once: changing it after the first cuInit has no effect. */
Status find_devices(void) {
    static Status outcome = NOT_INITIALIZED;
    if (outcome == NOT_INITIALIZED) outcome = read_visible_devices();
    return outcome;
}

Status check_device(int device) {
    return device >= 0 && device < device_count ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceGetCount(int *count) {
    ENTER();
    *count = device_count;
    return SUCCESS;
}

API cuDeviceGet(int *device, int ordinal) {
    ENTER();
    TRY(check_device(ordinal));
    *device = ordinal;
    return SUCCESS;
}

API cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER();
    TRY(check_device(device));
    REQUIRE(attribute > 0 && attribute < ATTRIBUTE_COUNT, INVALID_VALUE);
    *value = attribute == PCI_BUS_ID ? 0xe0 + boards[device] : attributes[attribute];
    return SUCCESS;
}

API cuDeviceGetName(char *name, int length, int device) {
    ENTER();
    TRY(check_device(device));
    snprintf(name, length, "Simulated GPU");
    return SUCCESS;
}

API cuDeviceGetUuid(unsigned char *uuid, int device) {
    ENTER();
    TRY(check_device(device));
    const char *digits = uuids[boards[device]] + strlen("GPU-");
    for (int index = 0; index < 16; index++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &uuid[index]);
    }
    return SUCCESS;
}

API cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER();
    TRY(check_device(device));
    *bytes = memory_limits[device];
    return SUCCESS;
}

API cuDeviceCanAccessPeer(int *can_access, int device, int peer) {
    ENTER();
    TRY(check_device(device));
    TRY(check_device(peer));
    *can_access = device != peer;
    return SUCCESS;
}
