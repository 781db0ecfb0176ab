/* Modules and launches. An image only says which kernels exist: the code that runs is the same
 * source, compiled for the host into a library of its own.
 *
 * Loading waits for the whole device. CUDA may put it off until a kernel is first looked up, so
 * that waits too. */
#include <dlfcn.h>
#include <elf.h>

#include "driver.h"

#define KERNEL_LIBRARY "libsimulated_kernels.so"
enum { ARCHITECTURE = 90, CUDA_MACHINE = 190, FIRST_ABI_OF_CUDA_13 = 8 };

typedef struct Function Function;
typedef struct {
    Context *context; /* null once unloaded */
    unsigned long long context_id;
    Function *functions;
} Module;

struct Function {
    Function *next;
    Module *module;
    char *name;
    void *code;
};

static Arena modules = {sizeof(Module)}, functions = {sizeof(Function)};
static size_t (*argument_bytes)(const char *name);
static Fault (*run_on_host)(Launch *launch);
static const Context *running_context;

static void add_function(Module *module, const char *name, size_t length) {
    Function *function = new_handle(&functions);
    *function = (Function){module->functions, module, strndup(name, length)};
    module->functions = function;
}

static Status read_cubin(Module *module, const char *image) {
    const Elf64_Ehdr *header = (const void *)image;
    REQUIRE(header->e_machine == CUDA_MACHINE, INVALID_IMAGE);
    int shift = header->e_ident[EI_ABIVERSION] >= FIRST_ABI_OF_CUDA_13 ? 8 : 0;
    REQUIRE((header->e_flags >> shift & 0xff) == ARCHITECTURE, NO_BINARY_FOR_GPU);
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *symbols = (const void *)(image + table->sh_offset);
        for (size_t index = 0; index < table->sh_size / sizeof *symbols; index++) {
            const char *name = image + sections[table->sh_link].sh_offset + symbols[index].st_name;
            if (ELF64_ST_TYPE(symbols[index].st_info) == STT_FUNC)
                add_function(module, name, strlen(name));
        }
    }
    return SUCCESS;
}

static Status read_ptx(Module *module, const char *text) {
    const char *target = strstr(text, ".target sm_");
    REQUIRE(target, INVALID_IMAGE);
    REQUIRE(atoi(target + strlen(".target sm_")) <= ARCHITECTURE, INVALID_PTX);
    while ((text = strstr(text, ".entry "))) {
        text += strlen(".entry ");
        add_function(module, text, strcspn(text, "( \n"));
    }
    return SUCCESS;
}

static Status check_module(const Module *module) {
    bool is_loaded = is_handle(&modules, module) && module->context;
    return is_loaded && module->context_id == module->context->id ? SUCCESS : INVALID_HANDLE;
}

API cuModuleLoadData(Module **result, const char *image) {
    ENTER_UNSAFE(context);
    REQUIRE(result && image, INVALID_VALUE);
    TRY(wait_for_device(context));
    Module *module = new_handle(&modules);
    TRY(strncmp(image, ELFMAG, SELFMAG) ? read_ptx(module, image) : read_cubin(module, image));
    module->context = context;
    module->context_id = context->id;
    *result = module;
    return SUCCESS;
}

API cuModuleUnload(Module *module) {
    ENTER_UNSAFE(context);
    TRY(check_module(module));
    TRY(wait_for_device(context));
    module->context = NULL;
    return SUCCESS;
}

static void *host_code(const char *name) {
    static void *library;
    if (!library && (library = dlopen(KERNEL_LIBRARY, RTLD_NOW))) {
        argument_bytes = dlsym(library, "kernel_argument_bytes");
        run_on_host = dlsym(library, "run_grid");
    }
    void *code = library && argument_bytes(name) ? dlsym(library, name) : NULL;
    if (!code)
        fprintf(stderr, "simulated CUDA driver: no host code for the kernel %s (%s)\n", name,
                dlerror() ?: "its arguments are unknown");
    return code;
}

API cuModuleGetFunction(Function **result, Module *module, const char *name) {
    ENTER_CONTEXT(context);
    TRY(check_module(module));
    Function *function = module->functions;
    while (function && strcmp(function->name, name)) function = function->next;
    REQUIRE(function, NOT_FOUND);
    if (!function->code) {
        TRY(forbid_during_capture());
        TRY(wait_for_device(context));
    }
    REQUIRE(function->code = host_code(name), NOT_SUPPORTED);
    *result = function;
    return SUCCESS;
}

/* A kernel sees device memory at its shadow, and other memory where it is. */
static uintptr_t as_the_host_sees(uintptr_t address) {
    return in_window(address - WINDOW_BYTES) ? address - WINDOW_BYTES : address;
}

static Range permitted(uintptr_t address) {
    Allocation *found = in_window(address) ? NULL : allocation_at(as_the_host_sees(address));
    if (!found || found->awaits_stream || !is_reachable(found, running_context)) return (Range){0};
    uintptr_t start = (uintptr_t)bytes_at(found->start);
    return (Range){start, start + found->bytes};
}

static void run_launch(Work *work, Context *context) {
    Launch *launch = work->owned;
    running_context = context;
    launch->window = window;
    launch->permitted = permitted;
    Fault fault = run_on_host(launch);
    if (fault)
        set_fault(context, fault == FAULT_MISALIGNED ? MISALIGNED_ADDRESS : ILLEGAL_ADDRESS,
                  launch->name, as_the_host_sees(launch->faulty_address));
}

static bool is_within(unsigned size, unsigned most) { return size >= 1 && size <= most; }

API cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Stream *handle, void **parameters, void **extra) {
    ENTER_CONTEXT(context);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    REQUIRE(is_handle(&functions, function) && function->code, INVALID_HANDLE);
    TRY(check_module(function->module));
    REQUIRE(function->module->context == context && stream->context == context, INVALID_HANDLE);
    REQUIRE(is_within(grid_x, INT32_MAX) && is_within(grid_y, 65535) && is_within(grid_z, 65535) &&
                is_within(block_x, 1024) && is_within(block_y, 1024) && is_within(block_z, 64) &&
                block_x * block_y * block_z <= 1024,
            INVALID_VALUE);
    REQUIRE(!shared_bytes && !extra, NOT_SUPPORTED);
    REQUIRE(parameters && parameters[0], INVALID_VALUE);

    Launch *launch = zeroed(sizeof *launch);
    *launch = (Launch){
        function->name, function->code, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
    memcpy(launch->arguments, parameters[0], argument_bytes(function->name));
    enqueue(stream, (Work){.run = run_launch, .owned = launch, .owned_bytes = sizeof *launch});
    statistics.launches++;
    return SUCCESS;
}
