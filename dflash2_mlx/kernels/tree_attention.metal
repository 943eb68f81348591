// Attention of a block's rows over one span of its keys; tree_attention_merge.metal joins the spans.
// A query is one row of one head. One threadgroup of 8 SIMD groups per (span of a sequence, KV head,
// batch of 8 * TILES queries). It takes 64 keys at a time: each SIMD group scores 8 of them, and
// then weighs an eighth of the values' width. So one thread alone loads any entry of a key or a
// value, and uses it for all the queries. The spans take these steps in turn.
//
// With EXACT, a row's sums go by its position alone. The number of spans is fixed once each has a
// step, and a step or a span of which a row sees nothing adds zeros. The row's last 64 keys, which
// hold all of a tree's path, are left to a threadgroup of its own: its tail, which takes them in the
// path's order as one more span.
//   queries                   [1, all rows, HEADS, WIDTH]
//   forest                    each sequence's first row and the last one's end (9), then the parents
//   table                     the window or 0; whether a row sees its whole block; and for each
//                             sequence the end of its threadgroups, its spans, its first row in
//                             `sums`, its number of keys, their first row in the buffers, and the
//                             capacity
//   keys_of(s), values_of(s)  [1, KV_HEADS, capacity, WIDTH]; if quantized, words of BITS an entry
//   key_scales_of(s) and so on  if quantized: a scale and a bias for each GROUP_SIZE entries
//   sums                      [a block's rows for each span, HEADS, WIDTH], weighted, not yet divided
//   norms                     [the same, HEADS, 2], the highest score and the weights' total
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QUERIES = 8 * TILES;
constexpr int KEYS = 64;
constexpr int PITCH = KEYS + 4;  // so that neighbouring queries lie in other memory banks
constexpr int COLUMNS = WIDTH / 64;  // tiles in a SIMD group's share of the width
threadgroup float weights[QUERIES * PITCH];
threadgroup float fades[QUERIES];
threadgroup int tail_keys[KEYS];

const int member = thread_position_in_threadgroup.x;
const int team = simdgroup_index_in_threadgroup;
const int lane = thread_index_in_simdgroup;
// Of an 8 by 8 tile, a lane holds the entries [down, across] and [down, across + 1].
const int down = (lane >> 1 & 3) + (lane >> 2 & 4);
const int across = (lane << 1 & 2) + (lane >> 1 & 4);

int sequence = 0;
while (int(threadgroup_position_in_grid.x) >= table[2 + 6 * sequence]) {
    sequence++;
}
const auto place = table + 2 + 6 * sequence;
const int root = forest[sequence];
const int rows = forest[sequence + 1] - root;
const int spans = place[1] - EXACT;  // without the tail
const int turn = int(threadgroup_position_in_grid.x) - place[0] + spans + EXACT * rows;
const bool is_tail = EXACT && turn >= spans;
const int span = is_tail ? spans : turn;
const int tail_row = turn - spans;
const int last_key = place[3] - 1;
const int context = place[3] - rows;
const int steps = is_tail ? spans + 1 : last_key / KEYS + 1 - EXACT;
const int kv_head = threadgroup_position_in_grid.y;
const int first_query =
    (is_tail ? tail_row * GROUP : 0) + int(threadgroup_position_in_grid.z) * QUERIES;
const int end_query = (is_tail ? tail_row + 1 : rows) * GROUP;
if (first_query >= end_query) {
    return;  // the grid is for the largest block
}
const int tiles = metal::min(TILES, (end_query - first_query + 7) / 8);
const int64_t head_start = (int64_t(kv_head) * place[5] + place[4]) * WIDTH;

// Arrays stay in registers only while every index is a constant.
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#define EACH_TILE(tile) EACH(tile, TILES) if (tile < tiles)
// Queries past the last repeat a row, and keys past the last repeat a key. Neither counts.
#define ROW_OF(query) metal::min((query) / GROUP, rows - 1)
#define HEAD_OF(query) (kv_head * GROUP + (query) % GROUP)
#define SLOT_OF(query) ((place[2] + span * rows + ROW_OF(query)) * HEADS + HEAD_OF(query))
#define KEY_AT(index) (is_tail ? tail_keys[index] : metal::min(first_key + (index), last_key))

// READ fills an array with a head's entries from `at` on, which is a multiple of their number.
#ifdef key_scales_of
constexpr uint PER_WORD = 32 / BITS;
const auto key_words = keys_of(sequence) + head_start / PER_WORD;
const auto key_scales = key_scales_of(sequence) + head_start / GROUP_SIZE;
const auto key_biases = key_biases_of(sequence) + head_start / GROUP_SIZE;
const auto value_words = values_of(sequence) + head_start / PER_WORD;
const auto value_scales = value_scales_of(sequence) + head_start / GROUP_SIZE;
const auto value_biases = value_biases_of(sequence) + head_start / GROUP_SIZE;
#define READ(into, count, kind, at) { \
    const uint from = uint(at); \
    const float factor = float(kind##_scales[from / GROUP_SIZE]); \
    const float bias = float(kind##_biases[from / GROUP_SIZE]); \
    uint word = 0; \
    EACH(i, count) { \
        if (i % PER_WORD == 0) { \
            word = kind##_words[(from + i) / PER_WORD] >> (from % PER_WORD * BITS); \
        } \
        into[i] = metal::fma(factor, float(word & ((1u << BITS) - 1)), bias); \
        word >>= BITS; \
    } \
}
#else
const auto key_entries = keys_of(sequence) + head_start;
const auto value_entries = values_of(sequence) + head_start;
#define READ(into, count, kind, at) { \
    const auto from = kind##_entries + (at); \
    EACH(i, count) { into[i] = float(from[i]); } \
}
#endif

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
    seen_rows |= EXACT ? uint64_t(0) : uint64_t(1) << above;
    position++;
}
const int first_seen = table[0] != 0 ? position + 1 - table[0] : 0;

if (is_tail) {
    if (member < KEYS) {
        int above = tail_row;
        int behind = KEYS - 1 - member;
        for (; behind > 0 && above > 0; behind--) {
            above = forest[9 + root + above];
        }
        tail_keys[member] = metal::max(context + above - behind, 0);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

for (int step = span; step < steps; step += metal::max(spans, 1)) {
    const int first_key = step * KEYS;

    simdgroup_float8x8 scores[TILES];
    EACH(tile, TILES) { scores[tile] = make_filled_simdgroup_matrix<float, 8>(0.0f); }
    const int left_key = KEY_AT(team * 8 + across) * WIDTH + 4 * down;
    const int right_key = KEY_AT(team * 8 + across + 1) * WIDTH + 4 * down;
    // A dot product may take its terms in any order. In this one a lane's loads are adjacent.
    for (int start = 0; start < WIDTH; start += 32) {
        float left[4];
        float right[4];
        READ(left, 4, key, left_key + start)
        READ(right, 4, key, right_key + start)
        simdgroup_float8x8 key_parts[4];
        EACH(part, 4) {
            key_parts[part].thread_elements()[0] = left[part];
            key_parts[part].thread_elements()[1] = right[part];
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
            bool is_seen;
            if (EXACT) {
                is_seen = is_tail ? key - first_key >= KEYS - 1 - position : key <= position - KEYS;
            } else if (key < context) {
                is_seen = key >= first_seen;
            } else {
                is_seen = key <= last_key && (seen_rows >> (key - context) & 1) != 0;
            }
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
        float entries[2 * COLUMNS];
        const int share = KEY_AT(start + down) * WIDTH + (team * 8 + across) * COLUMNS;
        READ(entries, 2 * COLUMNS, value, share)
        simdgroup_float8x8 value_parts[COLUMNS];
        EACH(column, COLUMNS) {
            value_parts[column].thread_elements()[0] = entries[column];
            value_parts[column].thread_elements()[1] = entries[column + COLUMNS];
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
    if (query < end_query) {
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
if (member % 4 == 0 && watched < QUERIES && query < end_query) {
    norms[2 * SLOT_OF(query)] = highest;
    norms[2 * SLOT_OF(query) + 1] = total;
}

// MLX may put several kernels in one source text.
#undef EACH
#undef EACH_TILE
#undef ROW_OF
#undef HEAD_OF
#undef SLOT_OF
#undef KEY_AT
#undef READ
