// The part of Metal's standard library that our kernels use. A name that is missing here fails
// the build: add it when a kernel needs it.
#pragma once

#include "runtime.h"

using ushort = unsigned short;
using uint32_t = uint;
using int32_t = int;
using int64_t = long;
using uint64_t = unsigned long;

#define INFINITY __builtin_inff()

#ifdef CHECK_ADDRESS_SPACES
// For clang's syntax pass. A struct's methods work in one address space only, so a built-in
// type stands for both 16-bit floats.
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define SHARED_ARRAY(type, name, count) static threadgroup type name[count]
using half = _Float16;
using bfloat = _Float16;
#else
#define device
#define constant
#define threadgroup
#define SHARED_ARRAY(type, name, count) \
    static type name[count];            \
    runtime::share({#name, (char*)name, count, sizeof(type), true})
#include "floats.h"
#endif

using float16_t = half;
using bfloat16_t = bfloat;

namespace metal {

// Templates, so that mixed operand types fail here as they are ambiguous in Metal.
// Of a number and NaN, both give the number.
template <typename T> T max(T a, T b) { return a < b || a != a ? b : a; }
template <typename T> T min(T a, T b) { return b < a || a != a ? b : a; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline bool isnan(float x) { return x != x; }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
}  // namespace precise

template <typename T> T simd_sum(T x, int line = __builtin_LINE()) {
    return T(runtime::meet(runtime::at_simd_sum, line, x));
}
template <typename T> T simd_max(T x, int line = __builtin_LINE()) {
    return T(runtime::meet(runtime::at_simd_max, line, x));
}
template <typename T> T simd_min(T x, int line = __builtin_LINE()) {
    return T(runtime::meet(runtime::at_simd_min, line, x));
}
// Metal needs every lane to name the same source.
template <typename T> T simd_broadcast(T x, ushort source, int line = __builtin_LINE()) {
    return simd_sum(runtime::attributes().thread_index_in_simdgroup == source ? x : T(0), line);
}

template <typename T> T simd_shuffle_xor(T x, ushort bits, int line = __builtin_LINE()) {
    return T(runtime::swap_lanes(line, x, bits));
}

// A lane's two entries of a tile. They are NaN until they are set.
struct simdgroup_float8x8 {
    runtime::Entries entries = {{__builtin_nanf(""), __builtin_nanf("")}};
    auto& thread_elements() { return entries.of; }
};
template <typename T, int SIZE> simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
    static_assert(SIZE == 8 && __is_same(T, float));
    return {{{value, value}}};
}
inline void simdgroup_multiply_accumulate(
    simdgroup_float8x8& result, simdgroup_float8x8 a, simdgroup_float8x8 b, simdgroup_float8x8 c,
    int line = __builtin_LINE()) {
    result.entries = runtime::multiply_tiles(line, a.entries, b.entries, c.entries);
}

enum class mem_flags {
    mem_none = runtime::no_memory,
    mem_device = runtime::device_memory,
    mem_threadgroup = runtime::threadgroup_memory,
};

inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) {
    runtime::meet(runtime::at_barrier, line, int(flags));
}

}  // namespace metal

using namespace metal;
