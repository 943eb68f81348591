// The gated delta rule over a tree. One SIMD group per (value channel, head), which holds that
// row of the state in registers. No state is written: a row that does not follow its parent
// rebuilds the parent's from the first state and its ancestors' rank-one updates.
//   q, k     [rows, KEY_HEADS, KEY_WIDTH]
//   v, out   [rows, HEADS, WIDTH]
//   g, beta  [rows, HEADS]
//   state    [1, HEADS, WIDTH, KEY_WIDTH]
//   parents  [rows], at most 64
constexpr int HELD = (KEY_WIDTH + 31) / 32;
const int lane = thread_position_in_grid.x;
const int channel = thread_position_in_grid.y;
const int head = thread_position_in_grid.z;
const int key_head = head / (HEADS / KEY_HEADS);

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
// Lane n remembers the updates of rows n and n + 32.
float early_update = 0.0f;
float late_update = 0.0f;

for (int row = 0; row < parents_shape[0]; row++) {
    if (parents[row] != row - 1) {
        float decay = 1.0f;
        EACH_HELD(i) { current[i] = 0.0f; }
        for (int above = parents[row]; above >= 0; above = parents[above]) {
            const float remembered = above < 32 ? early_update : late_update;
            const float weight = decay * simd_broadcast(remembered, ushort(above % 32));
            const int start = (above * KEY_HEADS + key_head) * KEY_WIDTH;
            EACH_HELD(i) { current[i] += weight * ENTRY(k, start, i); }
            decay *= float(g[above * HEADS + head]);
        }
        EACH_HELD(i) { current[i] += decay * first[i]; }
    }

    const int start = (row * KEY_HEADS + key_head) * KEY_WIDTH;
    const int gate = row * HEADS + head;
    float key[HELD];
    float recalled = 0.0f;
    EACH_HELD(i) {
        key[i] = ENTRY(k, start, i);
        current[i] *= float(g[gate]);
        recalled += current[i] * key[i];
    }
    recalled = simd_sum(recalled);
    const float update = float(beta[gate]) * (float(v[gate * WIDTH + channel]) - recalled);
    early_update = row == lane ? update : early_update;
    late_update = row == lane + 32 ? update : late_update;

    float answer = 0.0f;
    EACH_HELD(i) {
        current[i] += update * key[i];
        answer += current[i] * ENTRY(q, start, i);
    }
    answer = simd_sum(answer);
    if (lane == 0) {
        out[gate * WIDTH + channel] = static_cast<T>(answer);
    }
}

// MLX may put several kernels in one source text.
#undef ENTRY
#undef EACH_HELD
