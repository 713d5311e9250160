/* Which code in a fatbin, a cubin or PTX loads on the GPU. A test keeps this in step with the audit's rule. */
#include "simulator.h"

#include <elf.h>

#define WRAPPER_MAGIC 0x466243b1u
#define FATBIN_MAGIC 0xba55ed50u

enum { PTX = 1, CUBIN = 2, SPECIFIC_FLAG = 0x100000, FAMILY_FLAG = 0x200000 };

typedef struct {
    uint32_t magic, version;
    const void *fatbin;
} Wrapper;

typedef struct {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
} FatbinHeader;

typedef struct __attribute__((packed)) {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    char skipped[12];
    uint32_t capability;
    uint64_t name, flags;
} FatbinEntry;

/* The variant is "a" for one architecture, "f" for its family, or empty. */
static void consider(CodeChoice *choice, bool is_ptx, int capability, const char *variant) {
    int own = gpu()->capability;
    bool same_major = capability / 10 == own / 10;
    bool loads = *variant == 'a' ? capability == own : capability <= own && (same_major || (is_ptx && !*variant));
    if (loads && capability > choice->capability) choice->capability = capability;
    size_t used = strlen(choice->codes);
    snprintf(choice->codes + used, sizeof choice->codes - used, "%s_%d%s ", is_ptx ? "compute" : "sm", capability,
             variant);
}

static void read_fatbin(CodeChoice *choice, const FatbinHeader *header) {
    const char *at = (const char *)header + header->header_size, *end = at + header->size;
    while (at < end) {
        const FatbinEntry *entry = (const FatbinEntry *)at;
        if (entry->header_size < sizeof *entry) return;
        const char *variant = entry->flags & SPECIFIC_FLAG ? "a" : entry->flags & FAMILY_FLAG ? "f" : "";
        if (entry->kind == PTX || entry->kind == CUBIN) consider(choice, entry->kind == PTX, entry->capability, variant);
        at += entry->header_size + entry->size;
    }
}

/* From CUDA 13, attribute 9 of .nv.compat marks code for one architecture. */
static bool is_marked_specific(const Elf64_Ehdr *elf) {
    const unsigned char *file = (const unsigned char *)elf;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(file + elf->e_shoff);
    for (int index = 0; index < elf->e_shnum; index++) {
        const char *name = (const char *)file + sections[elf->e_shstrndx].sh_offset + sections[index].sh_name;
        if (strcmp(name, ".nv.compat")) continue;
        const unsigned char *at = file + sections[index].sh_offset, *end = at + sections[index].sh_size;
        while (at + 4 <= end) {
            bool value_is_length = at[0] == 4;
            int value = at[2] | at[3] << 8;
            if (at[1] == 9 && !value_is_length && value) return true;
            at += value_is_length ? 4 + value : 4;
        }
    }
    return false;
}

static void read_cubin(CodeChoice *choice, const Elf64_Ehdr *elf) {
    if (elf->e_ident[EI_ABIVERSION] < 8) {
        consider(choice, false, elf->e_flags & 0xff, elf->e_flags & 0x800 ? "a" : "");
    } else {
        consider(choice, false, elf->e_flags >> 8 & 0xff, elf->e_flags & 0x8 || is_marked_specific(elf) ? "a" : "");
    }
}

static void read_ptx(CodeChoice *choice, const char *text) {
    const char *target = strstr(text, ".target");
    int capability;
    char variant[2] = "";
    if (target && sscanf(target, ".target sm_%d%1[af]", &capability, variant) >= 1) {
        consider(choice, true, capability, variant);
    }
}

CodeChoice choose_code(const void *image) {
    CodeChoice choice = {0};
    if (((const Wrapper *)image)->magic == WRAPPER_MAGIC) image = ((const Wrapper *)image)->fatbin;
    if (((const FatbinHeader *)image)->magic == FATBIN_MAGIC) {
        read_fatbin(&choice, image);
    } else if (!memcmp(image, ELFMAG, SELFMAG)) {
        read_cubin(&choice, image);
    } else {
        read_ptx(&choice, image);
    }
    if (!choice.codes[0]) {
        /* It may be LTO IR, which the driver would compile. */
        record("not-simulated", "%s\t", "device code in an unknown format");
        choice.capability = gpu()->capability;
    }
    return choice;
}
