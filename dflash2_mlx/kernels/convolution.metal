// One side of the dynamic convolution. One thread per (channel, row).
//   u, residual, out  [rows, WIDTH]
//   base              [side, TAPS, WIDTH]
//   dynamic           [rows, side, TAPS, WIDTH / GROUP]
//   depths            [rows]; no tap reaches past the first row of its block
const int channel = thread_position_in_grid.x;
const int row = thread_position_in_grid.y;

float sum = SIDE == 1 ? float(residual[row * WIDTH + channel]) : 0.0f;
for (int tap = 0; tap < TAPS && tap <= depths[row]; tap++) {
    const int slot = SIDE * TAPS + tap;
    const int group = (row * 2 * TAPS + slot) * (WIDTH / GROUP) + channel / GROUP;
    const float weight = float(base[slot * WIDTH + channel]) + float(dynamic[group]);
    sum += weight * float(u[(row - tap) * WIDTH + channel]);
}
out[row * WIDTH + channel] = static_cast<T>(sum);
