// The K highest entries of one slice of one row, best first; a tie goes to the lower id.
// One threadgroup of THREADS per (slice, row); each thread holds HELD entries in registers.
//   values, ids          [rows, WIDTH]; without HAS_IDS an entry's id is its column
//   top_values, top_ids  [rows, slices, K]
constexpr int SIMD_GROUPS = THREADS / 32;
constexpr uint NOBODY = 0xffffffffu;
threadgroup float group_best[SIMD_GROUPS];
threadgroup uint group_winner[SIMD_GROUPS];

const int member = thread_position_in_threadgroup.x;
const int slice = threadgroup_position_in_grid.x;
const int row = threadgroup_position_in_grid.y;
const int first_out = (row * int(threadgroups_per_grid.x) + slice) * K;

// These stay in registers only while every index is a constant, hence the unrolling.
float value[HELD];
uint id[HELD];
#pragma clang loop unroll(full)
for (int i = 0; i < HELD; i++) {
    const int column = (slice * HELD + i) * THREADS + member;
    value[i] = -INFINITY;
    id[i] = NOBODY;
    if (column < WIDTH) {
        // NaN ranks last, so every id that comes out is safe to index a codebook with.
        const float entry = float(values[row * WIDTH + column]);
        value[i] = metal::isnan(entry) ? -INFINITY : entry;
        id[i] = HAS_IDS ? uint(ids[row * WIDTH + column]) : uint(column);
    }
}

// Each barrier also keeps the other shared array from being rewritten while it is read.
for (int place = 0; place < K; place++) {
    float best = -INFINITY;
    #pragma clang loop unroll(full)
    for (int i = 0; i < HELD; i++) {
        best = metal::max(best, value[i]);
    }
    best = simd_max(best);
    if (thread_index_in_simdgroup == 0) {
        group_best[simdgroup_index_in_threadgroup] = best;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    #pragma clang loop unroll(full)
    for (int group = 0; group < SIMD_GROUPS; group++) {
        best = metal::max(best, group_best[group]);
    }

    uint winner = NOBODY;
    #pragma clang loop unroll(full)
    for (int i = 0; i < HELD; i++) {
        winner = metal::min(winner, value[i] == best ? id[i] : NOBODY);
    }
    winner = simd_min(winner);
    if (thread_index_in_simdgroup == 0) {
        group_winner[simdgroup_index_in_threadgroup] = winner;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    #pragma clang loop unroll(full)
    for (int group = 0; group < SIMD_GROUPS; group++) {
        winner = metal::min(winner, group_winner[group]);
    }

    if (member == 0) {
        top_values[first_out + place] = best;
        top_ids[first_out + place] = winner;
    }
    #pragma clang loop unroll(full)
    for (int i = 0; i < HELD; i++) {
        if (id[i] == winner) {
            value[i] = -INFINITY;
            id[i] = NOBODY;
        }
    }
}
