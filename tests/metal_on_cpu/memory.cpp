// Checks every load and store of a kernel for bounds, races and memory that holds no value yet.
// `-fsanitize=thread,bounds` makes the compiler report them to the hooks at the end.
#include <cstring>
#include <vector>

#include "runtime.h"

namespace runtime {
namespace {

constexpr size_t MAX_SHARED_BYTES = 32 * 1024;
constexpr int SEVERAL = -1;

struct Access {
    int group = 0;  // counted from 1, so 0 is "never"
    int thread = 0;
    int fences = 0;
};

struct Element {
    Access write, read;
};

struct Region : Buffer {
    bool shared;
    std::vector<Element> elements;  // empty for an input, which cannot race
};

// The buffers, then the running threadgroup's arrays.
std::vector<Region> regions;
size_t buffer_count, shared_bytes;
int group, thread, device_fences, shared_fences;

void add(const Buffer& buffer, bool shared) {
    // All ones is NaN in every float type, and out of range as an index.
    if (buffer.writable) std::memset(buffer.start, 0xff, buffer.count * buffer.item_size);
    regions.push_back({buffer, shared, std::vector<Element>(buffer.writable ? buffer.count : 0)});
}

// Only a barrier orders two threads, and nothing orders two threadgroups.
bool races(const Access& earlier, const Access& now) {
    if (!earlier.group) return false;
    if (earlier.group != now.group) return true;
    return earlier.thread != now.thread && earlier.fences == now.fences;
}

void touch(Region& region, size_t index, bool is_write) {
    Element& element = region.elements[index];
    const Access now = {group, thread, region.shared ? shared_fences : device_fences};
    if (races(element.write, now) || (is_write && races(element.read, now))) {
        fail("threads race on %s[%zu]", region.name, index);
    }
    if (is_write) {
        element.write = now;
    } else if (!element.write.group) {
        fail("%s[%zu] is read before it is written", region.name, index);
    } else {
        element.read = {group, races(element.read, now) ? SEVERAL : thread, now.fences};
    }
}

[[noreturn]] void fail_out_of_bounds(const void* address) {
    const auto offset = [&](const Region& region) { return long(address) - long(region.start); };
    const auto gap = [&](const Region& region) {
        const long bytes = offset(region);
        return bytes < 0 ? -bytes : bytes - long(region.count * region.item_size);
    };
    const Region* nearest = regions.data();
    for (const Region& region : regions) {
        if (gap(region) < gap(*nearest)) nearest = &region;
    }
    fail("%s[%ld] is out of bounds", nearest->name, offset(*nearest) / long(nearest->item_size));
}

void check(const void* address, size_t bytes, bool is_write) {
    if (on_own_stack(address)) return;
    for (Region& region : regions) {
        const size_t offset = size_t(address) - size_t(region.start);
        const size_t size = region.count * region.item_size;
        if (offset >= size || offset + bytes > size) continue;
        if (!region.writable) {
            if (is_write) fail("the input %s is written to", region.name);
            region.loaded += bytes / region.item_size;
            return;
        }
        for (size_t at = offset; at < offset + bytes; at += region.item_size) {
            touch(region, at / region.item_size, is_write);
        }
        return;
    }
    fail_out_of_bounds(address);
}

}  // namespace

size_t buffer(int index) { return size_t(regions[index].start); }

void share(Buffer array) {
    for (const Region& region : regions) {
        if (region.start == array.start) return;
    }
    shared_bytes += array.count * array.item_size;
    if (shared_bytes > MAX_SHARED_BYTES) fail("more than 32 KB of threadgroup memory");
    add(array, true);
}

void begin_launch(const Buffer* buffers, int count) {
    regions.clear();
    for (int i = 0; i < count; i++) add(buffers[i], false);
    buffer_count = count;
    group = device_fences = shared_fences = 0;
}

void begin_threadgroup() {
    regions.resize(buffer_count);
    shared_bytes = 0;
    group++;
}

void switch_thread(int index_in_threadgroup) { thread = index_in_threadgroup; }

void fence(int memory) {
    if (memory & device_memory) device_fences++;
    if (memory & threadgroup_memory) shared_fences++;
}

void end_launch(Buffer* buffers) {
    regions.resize(buffer_count);
    for (const Region& region : regions) {
        buffers++->loaded = region.loaded;
        for (size_t i = 0; i < region.elements.size(); i++) {
            if (!region.elements[i].write.group) fail("%s[%zu] is never written", region.name, i);
        }
    }
}

#define HOOKS(prefix, bytes)                                                       \
    void __tsan_##prefix##read##bytes(void* at) { check(at, bytes, false); }       \
    void __tsan_##prefix##write##bytes(void* at) { check(at, bytes, true); }

extern "C" {
HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)
void __tsan_read_range(void* at, size_t bytes) { check(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { check(at, bytes, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

// Newer clangs route copies of structs through these.
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
    check(from, bytes, false);
    check(to, bytes, true);
    return std::memcpy(to, from, bytes);
}
void* __tsan_memset(void* to, int byte, size_t bytes) {
    check(to, bytes, true);
    return std::memset(to, byte, bytes);
}

struct SourceLocation {
    const char* file;
    uint line;
};
void __ubsan_handle_out_of_bounds(const SourceLocation* where, size_t index) {
    fail("index %d is out of bounds on line %u", int(index), where->line);
}
}

}  // namespace runtime
