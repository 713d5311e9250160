/* What a cubin's sections say of each of its kernels. No instruction is decoded.

   The attributes' numbers were matched to the names that `cuobjdump -elf` prints, on kernels written for that. */
#include "simulator.h"

#include <elf.h>

enum {
    MAX_THREADS = 0x05,
    EXTERNALS = 0x0f,
    REQUIRED_THREADS = 0x10,
    STACK_SIZE = 0x12,
    EXIT_OFFSETS = 0x1c,
    REGISTER_COUNT = 0x2f,
    BLOCKS_PER_CLUSTER = 0x3d,
    EXPLICIT_CLUSTER = 0x3e,
    MAX_CLUSTER = 0x3f,
    SYSTEM_CALL_OFFSETS = 0x46,
    BLOCKS_ARE_CLUSTERS = 0x5b,
};
/* A kernel that only traps, or prints a complaint, has at most this many bytes of code. */
enum { LARGEST_STUB = 512, INSTRUCTION = 16 };

/* A record is a format, an attribute, and either a value or the length of the words that follow. */
typedef struct {
    int attribute, value, word_count;
    uint32_t words[3];
} Record;

static bool next_record(const char **at, const char *end, Record *found) {
    enum { HAS_WORDS = 4 };
    if (end - *at < 4) return false;
    const unsigned char *head = (const unsigned char *)*at;
    *found = (Record){.attribute = head[1], .value = head[2] | head[3] << 8};
    *at += 4;
    if (head[0] != HAS_WORDS) return true;
    size_t length = found->value;
    if (length > (size_t)(end - *at)) return false;
    found->value = 0;
    found->word_count = length / 4;
    memcpy(found->words, *at, length < sizeof found->words ? length : sizeof found->words);
    *at += length;
    return true;
}

bool has_attribute(const char *table, size_t size, int attribute) {
    Record each;
    for (const char *at = table; next_record(&at, table + size, &each);) {
        if (each.attribute == attribute && each.value) return true;
    }
    return false;
}

static const Elf64_Shdr *section_at(const char *cubin, size_t index) {
    return (const Elf64_Shdr *)(cubin + ((const Elf64_Ehdr *)cubin)->e_shoff) + index;
}

static const char *name_of(const char *cubin, const Elf64_Shdr *section) {
    return cubin + section_at(cubin, ((const Elf64_Ehdr *)cubin)->e_shstrndx)->sh_offset + section->sh_name;
}

const char *section_named(const void *cubin, const char *name, size_t *size) {
    for (size_t index = 0; index < ((const Elf64_Ehdr *)cubin)->e_shnum; index++) {
        const Elf64_Shdr *section = section_at(cubin, index);
        if (strcmp(name_of(cubin, section), name)) continue;
        *size = section->sh_size;
        return (const char *)cubin + section->sh_offset;
    }
    *size = 0;
    return NULL;
}

/* Names are long and many, so only their FNV-1a hashes are kept. */
uint64_t hash_of_name(const char *name) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *name; name++) hash = (hash ^ (unsigned char)*name) * 0x100000001b3;
    return hash;
}

static const char *after_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) ? NULL : name + strlen(prefix);
}

static const Elf64_Sym *symbol_at(const char *cubin, size_t index) {
    size_t size;
    const Elf64_Sym *symbols = (const Elf64_Sym *)section_named(cubin, ".symtab", &size);
    return index < size / sizeof *symbols ? &symbols[index] : NULL;
}

/* The compiler lists where a kernel exits, and where it calls printf or fails an assertion. It gives a branch to the
   end an exit of its own, so a kernel whose only exit follows such a call always makes that call. */
static Body body_of(const char *cubin, Record exits, Record calls, Record externals) {
    if (!exits.word_count) return ONLY_ABORTS;
    if (exits.word_count > 1) return WORKS;
    if (exits.words[0] <= INSTRUCTION) return ONLY_RETURNS;
    if (calls.word_count != 1 || externals.word_count != 1 || exits.words[0] > calls.words[0] + 2 * INSTRUCTION) {
        return WORKS;
    }
    size_t size;
    const Elf64_Sym *called = symbol_at(cubin, externals.words[0]);
    const char *names = section_named(cubin, ".strtab", &size);
    if (!called || called->st_name >= size) return WORKS;
    if (!strcmp(names + called->st_name, "__assertfail")) return ONLY_ABORTS;
    return strcmp(names + called->st_name, "vprintf") ? WORKS : ONLY_PRINTS;
}

static void read_kernel(Needs *needs, const char *cubin, const Elf64_Shdr *info) {
    Record each, exits = {0}, calls = {0}, externals = {0};
    const char *at = cubin + info->sh_offset, *end = at + info->sh_size;
    while (next_record(&at, end, &each)) {
        Dim size = {each.words[0], each.words[1], each.words[2]};
        switch (each.attribute) {
        case MAX_THREADS: needs->max_threads = volume(size); break;
        case REQUIRED_THREADS: needs->block = size; break;
        case BLOCKS_PER_CLUSTER: needs->cluster = size; break;
        case EXPLICIT_CLUSTER: needs->needs_cluster = true; break;
        case MAX_CLUSTER: needs->max_cluster = each.words[0]; break;
        case BLOCKS_ARE_CLUSTERS: needs->grid_counts_clusters = true; break;
        case EXTERNALS: externals = each; break;
        case EXIT_OFFSETS: exits = each; break;
        case SYSTEM_CALL_OFFSETS: calls = each; break;
        }
    }
    needs->code_size = section_at(cubin, info->sh_info)->sh_size;
    if (needs->code_size <= LARGEST_STUB) needs->body = body_of(cubin, exits, calls, externals);
}

/* One table for all kernels has records of a symbol and a number. */
static void read_counts(Needs *by_section, const char *cubin) {
    size_t size, symbols_size;
    const Elf64_Sym *symbols = (const Elf64_Sym *)section_named(cubin, ".symtab", &symbols_size);
    const char *table = section_named(cubin, ".nv.info", &size);
    Record each;
    for (const char *at = table; table && next_record(&at, table + size, &each);) {
        if (each.word_count != 2 || each.words[0] >= symbols_size / sizeof *symbols) continue;
        size_t section = symbols[each.words[0]].st_shndx;
        /* A function that was not inlined may lie inside its kernel's section. */
        if (section >= ((const Elf64_Ehdr *)cubin)->e_shnum || symbols[each.words[0]].st_value) continue;
        if (each.attribute == REGISTER_COUNT) by_section[section].registers = each.words[1];
        if (each.attribute == STACK_SIZE && (int)each.words[1] > 0) by_section[section].local = each.words[1];
    }
}

/* The list ends with NULL. */
char **kernel_names(const void *cubin) {
    enum { IS_KERNEL = 0x10 };
    size_t size, names_size, count = 0;
    const Elf64_Sym *symbols = (const Elf64_Sym *)section_named(cubin, ".symtab", &size);
    const char *names = section_named(cubin, ".strtab", &names_size);
    char **found = calloc(size / sizeof *symbols + 1, sizeof *found);
    for (const Elf64_Sym *each = symbols; each < symbols + size / sizeof *symbols; each++) {
        if (ELF64_ST_TYPE(each->st_info) != STT_FUNC || !(each->st_other & IS_KERNEL)) continue;
        if (each->st_name < names_size) found[count++] = strdup(names + each->st_name);
    }
    return found;
}

Needs *read_needs(const void *cubin, size_t *count) {
    const Elf64_Ehdr *elf = cubin;
    if (memcmp(cubin, ELFMAG, SELFMAG) || !elf->e_shnum) return NULL;
    /* From Hopper on, a kernel's section of shared memory begins with the part that the system reserves. */
    size_t reserved = gpu()->capability >= 90 ? gpu()->attributes[RESERVED_SHARED_MEMORY] : 0;
    Needs *found = calloc(elf->e_shnum, sizeof *found);
    for (size_t index = 0; index < elf->e_shnum; index++) {
        const Elf64_Shdr *section = section_at(cubin, index);
        const char *name = name_of(cubin, section), *kernel = after_prefix(name, ".text.");
        if (kernel) found[index].name_hash = hash_of_name(kernel);
        /* A kernel's other sections give the index of its code. */
        if (kernel || !section->sh_info || section->sh_info >= elf->e_shnum) continue;
        if (after_prefix(name, ".nv.info.")) read_kernel(&found[section->sh_info], cubin, section);
        if (after_prefix(name, ".nv.shared.") && section->sh_size > reserved) {
            found[section->sh_info].shared = section->sh_size - reserved;
        }
    }
    read_counts(found, cubin);
    *count = 0;
    for (size_t index = 0; index < elf->e_shnum; index++) {
        if (found[index].name_hash) found[(*count)++] = found[index];
    }
    return realloc(found, (*count + 1) * sizeof *found);
}
