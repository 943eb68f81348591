// A gated-delta layer's convolution along each row's own path, its SiLU, and the norms of q and k.
// One SIMD group per (head of q, k or v; row). It rounds to T wherever mlx-lm's ops do.
//   inputs         [1, rows, CHANNELS]
//   weight         [CHANNELS, TAPS, 1], for the oldest input first
//   scales         [3]: of q, of k, and the norms' epsilon
//   table          [9 + rows]: each sequence's first row and the last one's end, then the parents
//   earlier_of(s)  [1, TAPS - 1, CHANNELS]
//   mixed          [rows, CHANNELS]
//   joined         [1, sequences * (TAPS - 1) + rows, CHANNELS]
constexpr int NORMED = 2 * KEY_HEADS * KEY_WIDTH;
constexpr int CHANNELS = NORMED + HEADS * WIDTH;
constexpr int REMEMBERED = TAPS - 1;
constexpr int HELD = ((KEY_WIDTH > WIDTH ? KEY_WIDTH : WIDTH) + 31) / 32;
const int lane = thread_position_in_grid.x;
const int head = thread_position_in_grid.y;
const int row = thread_position_in_grid.z;
const bool is_normed = head < 2 * KEY_HEADS;
const int width = is_normed ? KEY_WIDTH : WIDTH;
const int first = is_normed ? head * KEY_WIDTH : NORMED + (head - 2 * KEY_HEADS) * WIDTH;

int sequence = 0;
int sequences = 0;
for (int slot = 0; slot < 8; slot++) {
    sequence += row >= table[slot + 1] ? 1 : 0;
    sequences += table[slot + 1] > table[slot] ? 1 : 0;
}
const int root = table[sequence];
const auto earlier = earlier_of(sequence);

// Arrays stay in registers only while every index is a constant.
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#define ROUNDED(x) float(static_cast<T>(x))

// The sequence's own rows, with -1, -2 and so on for the inputs before its root.
int sources[TAPS];
int above = row - root;
EACH(back, TAPS) {
    sources[TAPS - 1 - back] = above;
    above = above >= 0 ? table[9 + root + above] : above - 1;
}

float held[HELD];
float squares = 0.0f;
EACH(i, HELD) {
    const int channel = first + i * 32 + lane;
    float sum = 0.0f;
    if (i * 32 + lane < width) {
        EACH(tap, TAPS) {
            const float input = sources[tap] >= 0
                ? float(inputs[(root + sources[tap]) * CHANNELS + channel])
                : float(earlier[(REMEMBERED + sources[tap]) * CHANNELS + channel]);
            sum += input * float(weight[channel * TAPS + tap]);
        }
        joined[(sequences * REMEMBERED + row) * CHANNELS + channel] = inputs[row * CHANNELS + channel];
        for (int old = 0; row == root && old < REMEMBERED; old++) {
            joined[(sequence * REMEMBERED + old) * CHANNELS + channel] = earlier[old * CHANNELS + channel];
        }
    }
    const float x = ROUNDED(sum);
    held[i] = ROUNDED(x * ROUNDED(1.0f / (1.0f + metal::precise::exp(-x))));
    squares += held[i] * held[i];
}

const float norm = metal::precise::rsqrt(simd_sum(squares) / float(width) + scales[2]);
const float scale = scales[head < KEY_HEADS ? 0 : 1];
EACH(i, HELD) {
    if (i * 32 + lane < width) {
        const float entry = is_normed ? scale * ROUNDED(held[i] * norm) : held[i];
        mixed[row * CHANNELS + first + i * 32 + lane] = static_cast<T>(entry);
    }
}

// MLX may put several kernels in one source text.
#undef EACH
#undef ROUNDED
