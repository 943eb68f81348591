// Runs a grid, one threadgroup at a time. Each thread is a fiber that runs until it reaches a
// barrier, a SIMD call or its end; its peers must then stop at the same place.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>

#include "runtime.h"

namespace runtime {
namespace {

constexpr uint MAX_THREADS = 256, SIMD_WIDTH = 32;

struct Fiber {
    jmp_buf context;
    Attributes attributes;
    Stop stop;
    int line;
    double operand;
    uint partner_bits;
    Entries a, b, c;
    bool started;
    // Not a power of two, or the tops of all stacks would compete for the same cache lines.
    alignas(16) char stack[65000];
};

Fiber fibers[MAX_THREADS];
Fiber* current;
jmp_buf scheduler, launch_failed;
char message[400];
bool backwards;

uint in_order(uint step, uint count) { return backwards ? count - 1 - step : step; }
uint volume(uint3 size) { return size.x * size.y * size.z; }
uint3 position(uint index, uint3 size) {
    return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

void serve() {
    for (;;) {
        kernel_entry();
        meet(finished, 0, 0);
    }
}

// `swapcontext` makes a system call at each switch and `_longjmp` does not, so a context is
// used only to get on to a new stack.
[[noreturn]] void start(Fiber& fiber) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, serve, 0);
    fiber.started = true;
    setcontext(&context);
    fail("could not start a fiber");
}

void resume(uint index) {
    current = &fibers[index];
    switch_thread(index);
    if (_setjmp(scheduler)) return;
    if (current->started) _longjmp(current->context, 1);
    start(*current);
}

void require_same_stop(const Fiber* peers, uint count) {
    for (const Fiber* peer = peers; peer < peers + count; peer++) {
        if (peer->stop != peers->stop || peer->line != peers->line) {
            fail("only some threads reach the barrier or SIMD call on line %d",
                 std::max(peer->line, peers->line));
        }
    }
}

void reduce(Fiber* lanes, uint count) {
    double result = lanes->operand;
    for (uint lane = 1; lane < count; lane++) {
        const double operand = lanes[lane].operand;
        result = lanes->stop == at_simd_sum ? result + operand
            : lanes->stop == at_simd_max    ? std::fmax(result, operand)
                                            : std::fmin(result, operand);
    }
    for (uint lane = 0; lane < count; lane++) lanes[lane].operand = result;
}

void swap(Fiber* lanes, uint count) {
    double before[SIMD_WIDTH];
    for (uint lane = 0; lane < count; lane++) before[lane] = lanes[lane].operand;
    for (uint lane = 0; lane < count; lane++) {
        const uint partner = lane ^ lanes[lane].partner_bits;
        if (partner >= count) fail("lane %u has no partner on line %d", lane, lanes->line);
        lanes[lane].operand = before[partner];
    }
}

// Which lane holds the entries [row, 2 * n] and [row, 2 * n + 1] of a tile on Apple's GPUs. Metal
// does not promise this, but MLX's own kernels rely on it.
constexpr int HOLDER[8][4] = {
    {0, 1, 8, 9},     {2, 3, 10, 11},   {4, 5, 12, 13},   {6, 7, 14, 15},
    {16, 17, 24, 25}, {18, 19, 26, 27}, {20, 21, 28, 29}, {22, 23, 30, 31}};

void multiply(Fiber* lanes, uint count) {
    if (count < SIMD_WIDTH) fail("a partial SIMD group multiplies tiles on line %d", lanes->line);
    float a[8][8], b[8][8];
    for (int at = 0; at < 64; at++) {
        const Fiber& holder = lanes[HOLDER[at / 8][at % 8 / 2]];
        a[at / 8][at % 8] = holder.a.of[at % 2];
        b[at / 8][at % 8] = holder.b.of[at % 2];
    }
    for (int at = 0; at < 64; at++) {
        float& sum = lanes[HOLDER[at / 8][at % 8 / 2]].c.of[at % 2];
        for (int inner = 0; inner < 8; inner++) sum += a[at / 8][inner] * b[inner][at % 8];
    }
}

// A SIMD group runs all the way to a barrier before the next one starts: the widest skew that a
// GPU allows.
void run_to_barrier(uint first, uint count) {
    Fiber* lanes = fibers + first;
    for (;;) {
        for (uint step = 0; step < count; step++) resume(first + in_order(step, count));
        require_same_stop(lanes, count);
        if (lanes->stop == finished || lanes->stop == at_barrier) return;
        if (lanes->stop == at_tiles) multiply(lanes, count);
        else if (lanes->stop == at_simd_swap) swap(lanes, count);
        else reduce(lanes, count);
    }
}

void run_threadgroup(uint threads) {
    const uint simd_groups = (threads + SIMD_WIDTH - 1) / SIMD_WIDTH;
    begin_threadgroup();
    do {
        for (uint step = 0; step < simd_groups; step++) {
            const uint first = in_order(step, simd_groups) * SIMD_WIDTH;
            run_to_barrier(first, std::min(SIMD_WIDTH, threads - first));
        }
        require_same_stop(fibers, threads);
        fence(int(fibers->operand));
    } while (fibers->stop != finished);
}

void run_grid(uint3 grid, uint3 full) {
    const uint3 groups = {
        (grid.x + full.x - 1) / full.x, (grid.y + full.y - 1) / full.y,
        (grid.z + full.z - 1) / full.z};
    for (uint step = 0; step < volume(groups); step++) {
        const uint3 group = position(in_order(step, volume(groups)), groups);
        const uint3 origin = {group.x * full.x, group.y * full.y, group.z * full.z};
        const uint3 size = {
            std::min(full.x, grid.x - origin.x), std::min(full.y, grid.y - origin.y),
            std::min(full.z, grid.z - origin.z)};
        for (uint index = 0; index < volume(size); index++) {
            const uint3 local = position(index, size);
            const uint3 global = {origin.x + local.x, origin.y + local.y, origin.z + local.z};
            fibers[index].attributes = {
                global, local, group, groups, index % SIMD_WIDTH, index / SIMD_WIDTH};
        }
        run_threadgroup(volume(size));
    }
}

}  // namespace

Attributes attributes() { return current->attributes; }

double meet(Stop stop, int line, double operand) {
    current->stop = stop;
    current->line = line;
    current->operand = operand;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
    return current->operand;
}

double swap_lanes(int line, double operand, uint bits) {
    current->partner_bits = bits;
    return meet(at_simd_swap, line, operand);
}

Entries multiply_tiles(int line, Entries a, Entries b, Entries c) {
    current->a = a;
    current->b = b;
    current->c = c;
    meet(at_tiles, line, 0);
    return current->c;
}

bool on_own_stack(const void* address) {
    return size_t(address) - size_t(current->stack) < sizeof current->stack;
}

void fail(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    _longjmp(launch_failed, 1);
}

// Gives the first fault, or an empty string.
extern "C" const char* dispatch(
    Buffer* buffers, int count, const uint3* grid, const uint3* group, int reversed) {
    if (_setjmp(launch_failed)) {
        for (Fiber& fiber : fibers) fiber.started = false;
        return message;
    }
    backwards = reversed;
    begin_launch(buffers, count);
    run_grid(*grid, *group);
    end_launch(buffers);
    return "";
}

}  // namespace runtime
