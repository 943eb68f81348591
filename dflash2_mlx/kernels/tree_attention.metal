// Attention of a block's rows over one span of its keys; tree_attention_merge.metal joins the spans.
// A query is one row of one head. One threadgroup of 8 SIMD groups per (span of a sequence, KV head,
// batch of 8 * TILES queries). It takes 64 keys at a time: each SIMD group scores 8 of them, and
// then weighs an eighth of the values' width. So one thread alone loads any entry of a key or a
// value, and uses it for all the queries.
//   queries                   [1, all rows, HEADS, WIDTH]
//   forest                    each sequence's first row and the last one's end (9), then the parents
//   table                     the window or 0; whether a row sees its whole block; and for each
//                             sequence its first span, its spans, its first row in `sums`, its
//                             number of keys, their first row in the buffers, and the capacity
//   keys_of(s), values_of(s)  [1, KV_HEADS, capacity, WIDTH]
//   sums                      [a block's rows for each span, HEADS, WIDTH], weighted, not yet divided
//   norms                     [the same, HEADS, 2], the highest score and the weights' total
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QUERIES = 8 * TILES;
constexpr int KEYS = 64;
constexpr int PITCH = KEYS + 4;  // so that neighbouring queries lie in other memory banks
constexpr int COLUMNS = WIDTH / 64;  // tiles in a SIMD group's share of the width
threadgroup float weights[QUERIES * PITCH];
threadgroup float fades[QUERIES];

const int member = thread_position_in_threadgroup.x;
const int team = simdgroup_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
// Of an 8 by 8 tile, a lane holds the entries [down, across] and [down, across + 1].
const int down = (lane >> 1 & 3) + (lane >> 2 & 4);
const int across = (lane << 1 & 2) + (lane >> 1 & 4);

int sequence = 0;
while (int(threadgroup_position_in_grid.x) >= table[2 + 6 * sequence] + table[3 + 6 * sequence]) {
    sequence++;
}
const auto place = table + 2 + 6 * sequence;
const int root = forest[sequence];
const int rows = forest[sequence + 1] - root;
const int span = int(threadgroup_position_in_grid.x) - place[0];
const int spans = place[1];
const int last_key = place[3] - 1;
const int context = place[3] - rows;
const int steps = last_key / KEYS + 1;
const int kv_head = threadgroup_position_in_grid.y;
const int first_query = int(threadgroup_position_in_grid.z) * QUERIES;
if (first_query >= rows * GROUP) {
    return;  // the grid is for the largest block
}
const int tiles = metal::min(TILES, (rows * GROUP - first_query + 7) / 8);
const int64_t head_start = (int64_t(kv_head) * place[5] + place[4]) * WIDTH;
const auto own_keys = keys_of(sequence) + head_start;
const auto own_values = values_of(sequence) + head_start + (team * 8 + across) * COLUMNS;

// Arrays stay in registers only while every index is a constant.
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#define EACH_TILE(tile) EACH(tile, TILES) if (tile < tiles)
// Queries past the last repeat a row, and keys past the last repeat a key. Neither counts.
#define ROW_OF(query) metal::min((query) / GROUP, rows - 1)
#define HEAD_OF(query) (kv_head * GROUP + (query) % GROUP)
#define SLOT_OF(query) ((place[2] + span * rows + ROW_OF(query)) * HEADS + HEAD_OF(query))

int query_start[TILES];
simdgroup_float8x8 mixed[TILES][COLUMNS];
EACH(tile, TILES) {
    const int query = first_query + tile * 8 + down;
    query_start[tile] = ((root + ROW_OF(query)) * HEADS + HEAD_OF(query)) * WIDTH;
    EACH(column, COLUMNS) { mixed[tile][column] = make_filled_simdgroup_matrix<float, 8>(0.0f); }
}
// Four neighbouring threads keep one query's softmax. The highest score starts finite, so that
// a span in which a row sees no key gives zeros and not NaN.
const int watched = member / 4;
float highest = -3e38f;
float total = 0.0f;
// That query sees the context from `first_seen` on, and the block's rows whose bits are set.
uint64_t seen_rows = table[1] != 0 ? ~uint64_t(0) : uint64_t(0);
int position = context - 1;
for (int above = ROW_OF(first_query + watched); above >= 0; above = forest[9 + root + above]) {
    seen_rows |= uint64_t(1) << above;
    position++;
}
const int first_seen = table[0] != 0 ? position + 1 - table[0] : 0;

for (int step = span * steps / spans; step < (span + 1) * steps / spans; step++) {
    const int first_key = step * KEYS;

    simdgroup_float8x8 scores[TILES];
    EACH(tile, TILES) { scores[tile] = make_filled_simdgroup_matrix<float, 8>(0.0f); }
    const int scored = first_key + team * 8 + across;
    const auto left_key = own_keys + metal::min(scored, last_key) * WIDTH;
    const auto right_key = own_keys + metal::min(scored + 1, last_key) * WIDTH;
    // A dot product may take its terms in any order. In this one a lane's loads are adjacent.
    for (int start = 0; start < WIDTH; start += 32) {
        simdgroup_float8x8 key_parts[4];
        EACH(part, 4) {
            key_parts[part].thread_elements()[0] = float(left_key[start + 4 * down + part]);
            key_parts[part].thread_elements()[1] = float(right_key[start + 4 * down + part]);
        }
        EACH_TILE(tile) {
            const auto entries = queries + query_start[tile] + start + 4 * across;
            EACH(part, 4) {
                simdgroup_float8x8 asked;
                asked.thread_elements()[0] = float(entries[part]);
                asked.thread_elements()[1] = float(entries[part + 4]);
                simdgroup_multiply_accumulate(scores[tile], asked, key_parts[part], scores[tile]);
            }
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the last step's weights have been used
    EACH_TILE(tile) {
        const int at = (tile * 8 + down) * PITCH + team * 8 + across;
        weights[at] = scores[tile].thread_elements()[0];
        weights[at + 1] = scores[tile].thread_elements()[1];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (watched < 8 * tiles) {  // whole SIMD groups
        float own[KEYS / 4];
        float peak = highest;
        EACH(i, KEYS / 4) {
            const int key = first_key + 4 * i + member % 4;
            const bool is_seen = key < context
                ? key >= first_seen
                : key <= last_key && (seen_rows >> (key - context) & 1) != 0;
            own[i] = is_seen ? weights[watched * PITCH + key - first_key] * scale[0] : -INFINITY;
            peak = metal::max(peak, own[i]);
        }
        peak = metal::max(peak, simd_shuffle_xor(peak, ushort(1)));
        peak = metal::max(peak, simd_shuffle_xor(peak, ushort(2)));
        const float fade = metal::precise::exp(highest - peak);
        highest = peak;
        total *= fade;
        EACH(i, KEYS / 4) {
            const float weight = metal::precise::exp(own[i] - peak);
            weights[watched * PITCH + 4 * i + member % 4] = weight;
            total += weight;
        }
        if (member % 4 == 0) {
            fades[watched] = fade;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    EACH_TILE(tile) {
        const float fade = fades[tile * 8 + down];
        EACH(column, COLUMNS) {
            mixed[tile][column].thread_elements()[0] *= fade;
            mixed[tile][column].thread_elements()[1] *= fade;
        }
    }
    // Column n of tile c is entry n * COLUMNS + c of the share, again for adjacent loads.
    for (int start = 0; start < KEYS; start += 8) {
        const int key = metal::min(first_key + start + down, last_key);
        const auto entries = own_values + key * WIDTH;
        simdgroup_float8x8 value_parts[COLUMNS];
        EACH(column, COLUMNS) {
            value_parts[column].thread_elements()[0] = float(entries[column]);
            value_parts[column].thread_elements()[1] = float(entries[column + COLUMNS]);
        }
        EACH_TILE(tile) {
            const int at = (tile * 8 + down) * PITCH + start + across;
            simdgroup_float8x8 weighing;
            weighing.thread_elements()[0] = weights[at];
            weighing.thread_elements()[1] = weights[at + 1];
            EACH(column, COLUMNS) {
                simdgroup_multiply_accumulate(
                    mixed[tile][column], weighing, value_parts[column], mixed[tile][column]);
            }
        }
    }
}

EACH(tile, TILES) {
    const int query = first_query + tile * 8 + down;
    if (query < rows * GROUP) {
        const int at = SLOT_OF(query) * WIDTH + (team * 8 + across) * COLUMNS;
        EACH(column, COLUMNS) {
            sums[at + column] = mixed[tile][column].thread_elements()[0];
            sums[at + column + COLUMNS] = mixed[tile][column].thread_elements()[1];
        }
    }
}
total += simd_shuffle_xor(total, ushort(1));
total += simd_shuffle_xor(total, ushort(2));
const int query = first_query + watched;
if (member % 4 == 0 && watched < QUERIES && query < rows * GROUP) {
    norms[2 * SLOT_OF(query)] = highest;
    norms[2 * SLOT_OF(query) + 1] = total;
}

// MLX may put several kernels in one source text.
#undef EACH
#undef EACH_TILE
#undef ROW_OF
#undef HEAD_OF
#undef SLOT_OF
