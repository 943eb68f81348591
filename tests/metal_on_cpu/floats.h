// The 16-bit floats, in software because compilers differ in which they have.
// Both round to nearest, ties to even. As in Metal, only `half` takes a float implicitly.
#pragma once

inline uint bits_of(float x) { return __builtin_bit_cast(uint, x); }
inline float float_of(uint bits) { return __builtin_bit_cast(float, bits); }

inline uint round_off(uint bits, int dropped) {
    const uint odd = bits >> dropped & 1;
    return (bits + (1u << (dropped - 1)) - 1 + odd) >> dropped;
}

struct bfloat {
    ushort bits;

    bfloat() = default;
    explicit bfloat(float x) : bits(x != x ? 0x7fc0 : round_off(bits_of(x), 16)) {}
    operator float() const { return float_of(uint(bits) << 16); }
};

struct half {
    // Exponents are biased by 15 here and by 127 in a float.
    static constexpr uint REBIAS = (127 - 15) << 10;
    static constexpr uint SIGN = 0x8000, INF = 0x7c00, QUIET_NAN = 0x7e00, LEAST_NORMAL = 0x0400;
    ushort bits;

    half() = default;
    half(float x) {
        const float size = __builtin_fabsf(x);
        const uint magnitude = x != x ? QUIET_NAN
            : size >= 0x1p16f         ? INF
            : size < 0x1p-14f         ? uint(__builtin_rintf(size * 0x1p24f))
                                      : round_off(bits_of(size), 13) - REBIAS;
        bits = (bits_of(x) >> 16 & SIGN) | magnitude;
    }
    operator float() const {
        const uint magnitude = bits & ~SIGN;
        const float size = magnitude > INF ? __builtin_nanf("")
            : magnitude == INF             ? INFINITY
            : magnitude < LEAST_NORMAL     ? magnitude * 0x1p-24f
                                           : float_of((magnitude + REBIAS) << 13);
        return bits & SIGN ? -size : size;
    }
};
