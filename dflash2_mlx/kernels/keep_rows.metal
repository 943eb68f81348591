// What a gated-delta layer remembers after some rows of its last pass. One SIMD group per (value
// channel, head), which holds that row of the state in registers.
//   k                 [rows, KEY_HEADS, KEY_WIDTH]
//   v                 [rows, HEADS, WIDTH]
//   g, beta           [rows, HEADS]
//   inputs            [1, REMEMBERED + rows, channels], of the convolution
//   state, new_state  [1, HEADS, WIDTH, KEY_WIDTH]
//   path              [kept rows]
//   last_inputs       [1, REMEMBERED, channels]
constexpr int HELD = (KEY_WIDTH + 31) / 32;
const int lane = thread_position_in_grid.x;
const int channel = thread_position_in_grid.y;
const int head = thread_position_in_grid.z;
const int key_head = head / (HEADS / KEY_HEADS);
const int kept = path_shape[0];
const int own = (head * WIDTH + channel) * KEY_WIDTH;

// Arrays stay in registers only while every index is a constant.
#define EACH_HELD(i) _Pragma("clang loop unroll(full)") for (int i = 0; i < HELD; i++)
#define IS_INSIDE(i) ((i) * 32 + lane < KEY_WIDTH)

float current[HELD];
EACH_HELD(i) { current[i] = IS_INSIDE(i) ? state[own + i * 32 + lane] : 0.0f; }
for (int place = 0; place < kept; place++) {
    const int row = path[place];
    const int start = (row * KEY_HEADS + key_head) * KEY_WIDTH;
    const int gate = row * HEADS + head;
    float key[HELD];
    float recalled = 0.0f;
    EACH_HELD(i) {
        key[i] = IS_INSIDE(i) ? float(k[start + i * 32 + lane]) : 0.0f;
        current[i] *= float(g[gate]);
        recalled += current[i] * key[i];
    }
    recalled = simd_sum(recalled);
    const float update = float(beta[gate]) * (float(v[gate * WIDTH + channel]) - recalled);
    EACH_HELD(i) { current[i] += update * key[i]; }
}
EACH_HELD(i) {
    if (IS_INSIDE(i)) {
        new_state[own + i * 32 + lane] = current[i];
    }
}

// The same threads copy the convolution's latest inputs, which saves a dispatch.
const int channels = inputs_shape[2];
const int first = (head * WIDTH + channel) * 32 + lane;
for (int at = first; at < REMEMBERED * channels; at += HEADS * WIDTH * 32) {
    const int place = kept + at / channels;  // among the earlier inputs and then the kept rows
    const int source = place < REMEMBERED ? place : REMEMBERED + path[place - REMEMBERED];
    last_inputs[at] = inputs[source * channels + at % channels];
}

// MLX may put several kernels in one source text.
#undef EACH_HELD
#undef IS_INSIDE
