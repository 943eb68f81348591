// The gated delta rule over trees. One SIMD group per (value channel, head, sequence), which holds
// that row of the state in registers. No state is written: a row that does not follow its parent
// rebuilds the parent's from the first state, by its ancestors' rank-one updates in their order.
// So a row's sums are those of path_delta.metal.
//   mixed        [rows, CHANNELS]: q, k and v
//   g, beta      [1, rows, HEADS]
//   table        [9 + rows]: each sequence's first row and the last one's end, then the parents
//   state_of(s)  [1, HEADS, WIDTH, KEY_WIDTH]
//   answers      [1, rows, HEADS, WIDTH]
// Without CORRECTS it is Mamba2's rule.
constexpr int KEYS = KEY_HEADS * KEY_WIDTH;
constexpr int CHANNELS = 2 * KEYS + HEADS * WIDTH;
constexpr int HELD = (KEY_WIDTH + 31) / 32;
const int lane = thread_position_in_grid.x;
const int channel = thread_position_in_grid.y;
const int head = int(thread_position_in_grid.z) % HEADS;
const int sequence = int(thread_position_in_grid.z) / HEADS;
const int root = table[sequence];
const int rows = table[sequence + 1] - root;
const auto parents = table + 9 + root;
const auto state = state_of(sequence);
const int query_start = head / (HEADS / KEY_HEADS) * KEY_WIDTH;

// A lane's entry of the vector that starts at `start`; past a ragged end, zero.
#define ENTRY(source, start, i) \
    ((i) * 32 + lane < KEY_WIDTH ? float(source[(start) + (i) * 32 + lane]) : 0.0f)
// Arrays stay in registers only while every index is a constant.
#define EACH_HELD(i) _Pragma("clang loop unroll(full)") for (int i = 0; i < HELD; i++)

float first[HELD];
float current[HELD];
EACH_HELD(i) {
    first[i] = ENTRY(state, (head * WIDTH + channel) * KEY_WIDTH, i);
    current[i] = first[i];
}
// Lane n remembers the updates of rows n and n + 32. Only a chain has more rows.
float early_update = 0.0f;
float late_update = 0.0f;

for (int row = 0; row < rows; row++) {
    if (parents[row] != row - 1) {
        uint64_t ancestors = 0;
        for (int above = parents[row]; above >= 0; above = parents[above]) {
            ancestors |= uint64_t(1) << above;
        }
        EACH_HELD(i) { current[i] = first[i]; }
        for (int above = 0; above <= parents[row]; above++) {
            if ((ancestors >> above & 1) != 0) {
                const float remembered = above < 32 ? early_update : late_update;
                const float update = simd_broadcast(remembered, ushort(above % 32));
                const float decay = float(g[(root + above) * HEADS + head]);
                const int start = (root + above) * CHANNELS + KEYS + query_start;
                EACH_HELD(i) { current[i] = metal::fma(update, ENTRY(mixed, start, i), current[i] * decay); }
            }
        }
    }

    const int start = (root + row) * CHANNELS;
    const int gate = (root + row) * HEADS + head;
    float key[HELD];
    float recalled = 0.0f;
    EACH_HELD(i) {
        key[i] = ENTRY(mixed, start + KEYS + query_start, i);
        current[i] *= float(g[gate]);
        recalled = metal::fma(current[i], key[i], recalled);
    }
    const float value = float(mixed[start + 2 * KEYS + head * WIDTH + channel]);
    const float update = float(beta[gate]) * (CORRECTS ? value - simd_sum(recalled) : value);
    early_update = row == lane ? update : early_update;
    late_update = row == lane + 32 ? update : late_update;

    float answer = 0.0f;
    EACH_HELD(i) {
        current[i] = metal::fma(update, key[i], current[i]);
        answer = metal::fma(current[i], ENTRY(mixed, start + query_start, i), answer);
    }
    answer = simd_sum(answer);
    if (lane == 0) {
        answers[gate * WIDTH + channel] = static_cast<T>(answer);
    }
}

// MLX may put several kernels in one source text.
#undef ENTRY
#undef EACH_HELD
