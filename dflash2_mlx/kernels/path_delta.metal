// The gated delta rule along one path for each sequence, and the layer's caches after it. One SIMD
// group per (value channel, head, sequence), which holds that row of the state in registers.
//   mixed                         [rows, CHANNELS]: q, k and v
//   g, beta                       [1, rows, HEADS]
//   joined                        [1, any, CHANNELS], the convolution's inputs
//   table                         where each path starts and the last ends (9), the paths' rows,
//                                 and REMEMBERED rows of `joined` for each path
//   state_of(s), new_state_of(s)  [1, HEADS, WIDTH, KEY_WIDTH]
//   last_inputs_of(s)             [1, REMEMBERED, CHANNELS]
//   answers                       [1, the paths' rows, HEADS, WIDTH]
// In a slot that is not used, each output is one number.
// Without CORRECTS it is Mamba2's rule.
constexpr int KEYS = KEY_HEADS * KEY_WIDTH;
constexpr int CHANNELS = 2 * KEYS + HEADS * WIDTH;
constexpr int HELD = (KEY_WIDTH + 31) / 32;
const int lane = thread_position_in_grid.x;
const int channel = thread_position_in_grid.y;
const int head = int(thread_position_in_grid.z) % HEADS;
const int sequence = int(thread_position_in_grid.z) / HEADS;
const int own = (head * WIDTH + channel) * KEY_WIDTH;
const int query_start = head / (HEADS / KEY_HEADS) * KEY_WIDTH;
const auto state = state_of(sequence);
const auto new_state = new_state_of(sequence);
const auto last_inputs = last_inputs_of(sequence);

// A lane's entry of the vector that starts at `start`; past a ragged end, zero.
#define ENTRY(source, start, i) \
    ((i) * 32 + lane < KEY_WIDTH ? float(source[(start) + (i) * 32 + lane]) : 0.0f)
// Arrays stay in registers only while every index is a constant.
#define EACH_HELD(i) _Pragma("clang loop unroll(full)") for (int i = 0; i < HELD; i++)

float current[HELD];
EACH_HELD(i) { current[i] = ENTRY(state, own, i); }
for (int step = table[sequence]; step < table[sequence + 1]; step++) {
    const int start = table[9 + step] * CHANNELS;
    const int gate = table[9 + step] * HEADS + head;
    float key[HELD];
    float recalled = 0.0f;
    EACH_HELD(i) {
        key[i] = ENTRY(mixed, start + KEYS + query_start, i);
        current[i] *= float(g[gate]);
        recalled = metal::fma(current[i], key[i], recalled);
    }
    const float value = float(mixed[start + 2 * KEYS + head * WIDTH + channel]);
    const float update = float(beta[gate]) * (CORRECTS ? value - simd_sum(recalled) : value);

    float answer = 0.0f;
    EACH_HELD(i) {
        current[i] = metal::fma(update, key[i], current[i]);
        answer = metal::fma(current[i], ENTRY(mixed, start + query_start, i), answer);
    }
    answer = simd_sum(answer);
    if (lane == 0) {
        answers[(step * HEADS + head) * WIDTH + channel] = static_cast<T>(answer);
    }
}
EACH_HELD(i) {
    if (i * 32 + lane < KEY_WIDTH) {
        new_state[own + i * 32 + lane] = current[i];
    }
}

// The same threads copy the convolution's last inputs, which saves a dispatch.
const auto sources = table + 9 + table[8] + sequence * REMEMBERED;
const int first = (head * WIDTH + channel) * 32 + lane;
for (int at = first; at < REMEMBERED * CHANNELS; at += HEADS * WIDTH * 32) {
    last_inputs[at] = joined[sources[at / CHANNELS] * CHANNELS + at % CHANNELS];
}
for (int slot = 0; first == 0 && sequence == 0 && slot < SLOTS; slot++) {
    if (table[slot] == table[slot + 1]) {
        new_state_of(slot)[0] = 0.0f;
        last_inputs_of(slot)[0] = joined[0];
    }
}

// MLX may put several kernels in one source text.
#undef ENTRY
#undef EACH_HELD
