// What a kernel, the scheduler (threads.cpp) and the access checks (memory.cpp) ask of each other.
// It includes nothing, so that a kernel compiles in a fraction of a second.
#pragma once

using uint = unsigned int;
using size_t = decltype(sizeof 0);

struct uint3 {
    uint x, y, z;
};

void kernel_entry();

namespace runtime {

struct Buffer {
    const char* name;
    char* start;
    size_t count, item_size;
    bool writable;
    size_t loaded;  // items that the launch has read from an input
};

struct Attributes {
    uint3 thread_position_in_grid, thread_position_in_threadgroup;
    uint3 threadgroup_position_in_grid, threadgroups_per_grid;
    uint thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
};

enum Fence { no_memory = 0, device_memory = 1, threadgroup_memory = 2 };
enum Stop { finished, at_barrier, at_simd_sum, at_simd_max, at_simd_min, at_simd_swap, at_tiles };

// threads.cpp
Attributes attributes();
// Waits for the thread's peers. A double holds any 32-bit operand of a SIMD reduction exactly.
double meet(Stop stop, int line, double operand);
// The operand of the lane whose index differs from this one's in `bits`.
double swap_lanes(int line, double operand, uint bits);
// A lane's two entries of each of three 8 by 8 tiles. It gets back its two of a * b + c.
struct Entries {
    float of[2];
};
Entries multiply_tiles(int line, Entries a, Entries b, Entries c);
bool on_own_stack(const void* address);
[[noreturn]] void fail(const char* format, ...);

// memory.cpp
size_t buffer(int index);
void share(Buffer array);
void begin_launch(const Buffer* buffers, int count);
void begin_threadgroup();
void switch_thread(int index_in_threadgroup);
void fence(int memory);
void end_launch(Buffer* buffers);

}  // namespace runtime
