#include "support.h"

#include <sys/mman.h>
#include <unistd.h>

bnorm_isa isa_after(bnorm_isa isa) {
    while (isa++ < BNORM_ISA_AVX512) {
        if (bnorm_isa_available(isa)) return isa;
    }
    return BNORM_ISA_BEST;
}

void need_dtype(bnorm_dtype dtype) {
    if (!dtype_is_built(dtype)) cr_skip_test("this build leaves out %s", formats[dtype].name);
}

void require_fixture(fixture *f) {
    FOR_EACH_ISA(isa) {
        report r = {0};
        REQUIRE(fixture_passes(f, isa, &r), "%s", r.failure);
    }
}

void require_trial(trial t) {
    fixture f;
    fixture_open(&f, &t);
    require_fixture(&f);
    fixture_close(&f);
}

size_t scaled(size_t native, size_t emulated) {
    static int emulator = -1;
    if (emulator < 0) emulator = getenv("BNORM_TEST_EMULATOR") != NULL;
    return emulator ? emulated : native;
}

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t whole_pages(size_t bytes) {
    return (bytes + page_size() - 1) / page_size() * page_size();
}

static void *allocate_at_start(size_t bytes) {
    char *pages = mmap(NULL, whole_pages(bytes) + 2 * page_size(), PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED, "mmap failed");
    /* qemu refuses an empty range. */
    REQUIRE(!bytes || !mprotect(pages + page_size(), whole_pages(bytes), PROT_READ | PROT_WRITE),
            "mprotect failed");
    return pages + page_size();
}

static void *allocate_at_end(size_t bytes) {
    return (char *)allocate_at_start(bytes) + (whole_pages(bytes) - bytes);
}

static void release_pages(void *block, size_t bytes) {
    char *first = (char *)block - (uintptr_t)block % page_size();
    munmap(first - page_size(), whole_pages(bytes) + 2 * page_size());
}

const allocator guard_before = {allocate_at_start, release_pages};
const allocator guard_after = {allocate_at_end, release_pages};

static size_t index_of(const tensor *t, size_t channel, size_t i) {
    return i / t->shape.inner * t->outer_step + channel * t->channel_step + i % t->shape.inner;
}

double get_value(const fixture *f, role r, size_t channel, size_t i) {
    const tensor *t = &f->tensors[r];
    return load_number(t->shape.dtype, t->data, index_of(t, channel, i));
}

void set_value(fixture *f, role r, size_t channel, size_t i, double value) {
    tensor *t = &f->tensors[r];
    store_number(t->shape.dtype, t->data, index_of(t, channel, i), value);
}

void set_channel(fixture *f, role r, size_t channel, double value) {
    const bnorm_shape *shape = &f->tensors[r].shape;
    for (size_t i = 0; i < shape->outer * shape->inner; i++) set_value(f, r, channel, i, value);
}
