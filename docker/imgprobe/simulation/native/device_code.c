/* Which code in a fatbin, a cubin or PTX loads on the GPU. A test keeps this in step with the audit's rule. */
#include "simulator.h"

#include <elf.h>

#define WRAPPER_MAGIC 0x466243b1u
#define FATBIN_MAGIC 0xba55ed50u

enum { PTX = 1, CUBIN = 2 };
enum { SPECIFIC_FLAG = 0x100000, FAMILY_FLAG = 0x200000, LZ4_FLAG = 0x2000, ZSTD_FLAG = 0x8000 };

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
    uint32_t packed_size;
    char skipped[8];
    uint32_t capability;
    uint64_t name, flags, unused, unpacked_size;
} FatbinEntry;

/* The variant is "a" for one architecture, "f" for its family, or empty. Returns whether the code loads. */
static bool consider(CodeChoice *choice, bool is_ptx, int capability, const char *variant) {
    int own = gpu()->capability;
    bool same_major = capability / 10 == own / 10;
    bool loads = *variant == 'a' ? capability == own : capability <= own && (same_major || (is_ptx && !*variant));
    if (loads && capability > choice->capability) choice->capability = capability;
    size_t used = strlen(choice->codes);
    snprintf(choice->codes + used, sizeof choice->codes - used, "%s_%d%s ", is_ptx ? "compute" : "sm", capability,
             variant);
    return loads;
}

/* This uses the system's libraries, which apt and dnf depend on. They are closed again, or a package that brings its
   own release of one would be given this one. */
static bool unpack(const FatbinEntry *entry, const void *packed, void *cubin) {
    bool is_zstd = entry->flags & ZSTD_FLAG;
    void *library = dlopen(is_zstd ? "libzstd.so.1" : "liblz4.so.1", RTLD_LAZY);
    if (!library) return false;
    size_t size = 0;
    if (is_zstd) {
        size_t (*zstd)(void *, size_t, const void *, size_t) = real_dlsym(library, "ZSTD_decompress");
        if (zstd) size = zstd(cubin, entry->unpacked_size, packed, entry->packed_size);
    } else {
        int (*lz4)(const void *, void *, int, int) = real_dlsym(library, "LZ4_decompress_safe");
        if (lz4) size = lz4(packed, cubin, entry->packed_size, entry->unpacked_size);
    }
    dlclose(library);
    return size == entry->unpacked_size;
}

static void read_kernels(CodeChoice *choice, const FatbinEntry *entry) {
    const char *stored = (const char *)entry + entry->header_size;
    if (entry->size < sizeof(Elf64_Ehdr)) return;
    if (!(entry->flags & (LZ4_FLAG | ZSTD_FLAG))) {
        choice->kernels = read_needs(stored, &choice->kernel_count);
        return;
    }
    void *cubin = malloc(entry->unpacked_size);
    if (cubin && unpack(entry, stored, cubin)) choice->kernels = read_needs(cubin, &choice->kernel_count);
    free(cubin);
}

/* The driver takes the cubin for the latest architecture, and of those the most specific. */
static int preference(const FatbinEntry *entry) {
    return 3 * entry->capability + (entry->flags & SPECIFIC_FLAG ? 2 : entry->flags & FAMILY_FLAG ? 1 : 0);
}

static const FatbinEntry *next_entry(const FatbinHeader *header, const FatbinEntry *last) {
    const char *start = (const char *)header + header->header_size;
    const char *at = last ? (const char *)last + last->header_size + last->size : start;
    const FatbinEntry *entry = (const FatbinEntry *)at;
    return at < start + header->size && entry->header_size >= sizeof *entry ? entry : NULL;
}

static void read_fatbin(CodeChoice *choice, const FatbinHeader *header) {
    const FatbinEntry *best = NULL;
    for (const FatbinEntry *entry = NULL; (entry = next_entry(header, entry));) {
        if (entry->kind != PTX && entry->kind != CUBIN) continue;
        const char *variant = entry->flags & SPECIFIC_FLAG ? "a" : entry->flags & FAMILY_FLAG ? "f" : "";
        bool loads = consider(choice, entry->kind == PTX, entry->capability, variant);
        if (loads && entry->kind == CUBIN && (!best || preference(entry) > preference(best))) best = entry;
    }
    if (best && (int)best->capability == choice->capability) read_kernels(choice, best);
}

/* From CUDA 13, attribute 9 of .nv.compat marks code for one architecture. */
static bool is_marked_specific(const Elf64_Ehdr *elf) {
    size_t size;
    const char *table = section_named(elf, ".nv.compat", &size);
    return table && has_attribute(table, size, 9);
}

static void read_cubin(CodeChoice *choice, const Elf64_Ehdr *elf) {
    if (elf->e_ident[EI_ABIVERSION] < 8) {
        consider(choice, false, elf->e_flags & 0xff, elf->e_flags & 0x800 ? "a" : "");
    } else {
        consider(choice, false, elf->e_flags >> 8 & 0xff, elf->e_flags & 0x8 || is_marked_specific(elf) ? "a" : "");
    }
    choice->kernels = read_needs(elf, &choice->kernel_count);
    choice->is_one_cubin = choice->kernels != NULL;
}

static void read_ptx(CodeChoice *choice, const char *text) {
    const char *target = strstr(text, ".target");
    int capability;
    char variant[2] = "";
    if (target && sscanf(target, ".target sm_%d%1[af]", &capability, variant) >= 1) {
        consider(choice, true, capability, variant);
    }
}

static const void *unwrapped(const Wrapper *image) { return image->magic == WRAPPER_MAGIC ? image->fatbin : image; }

CodeChoice choose_code(const void *image) {
    CodeChoice choice = {0};
    image = unwrapped(image);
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

const Needs *needs_of(const CodeChoice *choice, const char *name) {
    uint64_t hash = hash_of_name(name);
    for (size_t index = 0; index < choice->kernel_count; index++) {
        if (choice->kernels[index].name_hash == hash) return &choice->kernels[index];
    }
    return NULL;
}

/* Gives the most code that the kernel has for any GPU. This unpacks every cubin of the fatbin. */
size_t largest_code_of(const void *image, const char *name) {
    const FatbinHeader *header = unwrapped(image);
    size_t largest = 0;
    for (const FatbinEntry *entry = NULL; header->magic == FATBIN_MAGIC && (entry = next_entry(header, entry));) {
        CodeChoice other = {0};
        if (entry->kind == CUBIN) read_kernels(&other, entry);
        const Needs *needs = needs_of(&other, name);
        if (needs && needs->code_size > largest) largest = needs->code_size;
        free(other.kernels);
    }
    return largest;
}
