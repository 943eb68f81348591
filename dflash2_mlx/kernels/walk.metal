// One path through the lattice. A single SIMD group; lane i stands for candidate i.
//   scores                [rows, K, K]
//   candidates, noise, q  [rows, K]
//   temperatures, path    [rows]
const int lane = thread_position_in_grid.x;
const bool in_lattice = lane < K;

int from = 0;
for (int row = 0; row < scores_shape[0]; row++) {
    float score = -INFINITY;
    float noisy = -INFINITY;
    if (in_lattice) {
        score = scores[(row * K + from) * K + lane] / temperatures[row];
        noisy = score + noise[row * K + lane];
    }
    const float weight = metal::precise::exp(score - simd_max(score));
    const float total = simd_sum(weight);
    if (in_lattice) {
        q[row * K + lane] = weight / total;
    }

    // If no lane equals the maximum (NaN), the last candidate keeps the index in range.
    const float best = simd_max(noisy);
    from = simd_min(noisy == best && in_lattice ? lane : K - 1);
    if (lane == 0) {
        path[row] = candidates[row * K + from];
    }
}
