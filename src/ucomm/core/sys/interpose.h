/* Intercepts one shared library's calls to a function, by patching its global offset table.
 *
 * Unlike LD_PRELOAD, this works after the library is loaded, and affects no other library. */
#ifndef UCOMM_INTERPOSE_H
#define UCOMM_INTERPOSE_H

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The arguments and result of `redirect`, for its callback. */
typedef struct {
    uintptr_t inside; /* an address in the library */
    const char *name;
    void *replacement;
    int replaced; /* how many pointers have been patched */
} Redirection;

/* Returns the library's segment of this type that contains the address, or NULL. */
static const Elf64_Phdr *segment_at(const struct dl_phdr_info *library, uint32_t type,
                                    uintptr_t address)
{
    for (int index = 0; index < library->dlpi_phnum; index++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[index];
        if (segment->p_type == type
            && address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return segment;
    }
    return NULL;
}

/* Returns the value of an entry in the dynamic section; 0 if there is none. */
static uintptr_t dynamic_value(const struct dl_phdr_info *library, int64_t tag)
{
    for (int index = 0; index < library->dlpi_phnum; index++) {
        if (library->dlpi_phdr[index].p_type != PT_DYNAMIC)
            continue;
        const Elf64_Dyn *entry = (void *)(library->dlpi_addr + library->dlpi_phdr[index].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag)
                return entry->d_un.d_val;
    }
    return 0;
}

/* Returns the table that an entry of the dynamic section points to. Whether the loader has
 * already added the library's base address depends on the platform. */
static const void *dynamic_table(const struct dl_phdr_info *library, int64_t tag)
{
    uintptr_t value = dynamic_value(library, tag);
    return (void *)(value < library->dlpi_addr ? value + library->dlpi_addr : value);
}

/* Overwrites one entry of the table, even if RELRO has made it read-only. Returns 0 on failure. */
static int replace_pointer(const struct dl_phdr_info *library, uintptr_t place, void *replacement)
{
    uintptr_t page_size = sysconf(_SC_PAGESIZE), page = place & -page_size;
    /* The loader protects only the pages that the RELRO segment fills to their end. */
    int is_sealed = segment_at(library, PT_GNU_RELRO, page + page_size - 1) != NULL;
    if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0)
        return 0;
    *(void **)place = replacement;
    if (is_sealed)
        mprotect((void *)page, page_size, PROT_READ);
    return 1;
}

/* A callback for dl_iterate_phdr, which patches every relocation of the named function. */
static int redirect_in_library(struct dl_phdr_info *library, size_t size, void *argument)
{
    static const int64_t tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    Redirection *redirection = argument;
    if (segment_at(library, PT_LOAD, redirection->inside) == NULL)
        return 0;
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *relocations = dynamic_table(library, tables[table][0]);
        size_t count = dynamic_value(library, tables[table][1]) / sizeof *relocations;
        for (const Elf64_Rela *each = relocations; each < relocations + count; each++)
            if (strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, redirection->name) == 0)
                redirection->replaced += replace_pointer(
                    library, library->dlpi_addr + each->r_offset, redirection->replacement);
    }
    return 1;
}

/* Makes the library that contains the address `inside` call `replacement` in place of the
 * function `name`. Returns whether that has worked. */
static int redirect(uintptr_t inside, const char *name, void *replacement)
{
    Redirection redirection = {inside, name, replacement, 0};
    dl_iterate_phdr(redirect_in_library, &redirection);
    return redirection.replaced > 0;
}

#endif
