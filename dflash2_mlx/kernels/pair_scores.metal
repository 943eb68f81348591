// The selector's score of every (predecessor, candidate) pair. One SIMD group per pair.
//   logits, candidates      [rows, K]
//   anchors                 [rows]; negative unless the row is the first of its block
//   hidden                  [rows, RANK]
//   predecessors, successors  [vocab, RANK]
//   scores                  [rows, K, K]
const int lane = thread_position_in_grid.x;
const int from = thread_position_in_grid.y / K;
const int to = thread_position_in_grid.y % K;
const int row = thread_position_in_grid.z;

const int anchor = anchors[row];
const size_t before = anchor >= 0 ? size_t(anchor) : size_t(candidates[(row - 1) * K + from]);
const size_t after = candidates[row * K + to];

float affinity = 0.0f;
for (int r = lane; r < RANK; r += 32) {
    affinity += float(predecessors[before * RANK + r]) * float(hidden[row * RANK + r])
        * float(successors[after * RANK + r]);
}
affinity = simd_sum(affinity);

if (lane == 0) {
    float logit = logits[row * K + to] * multiplier[0];
    if (cap[0] > 0.0f) {
        logit = cap[0] * metal::precise::tanh(logit / cap[0]);
    }
    scores[(row * K + from) * K + to] = logit + affinity;
}
