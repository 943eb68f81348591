// Joins the spans of tree_attention.metal into one softmax. One thread per entry of the result.
//   sums   [spans, rows, heads, WIDTH]
//   norms  [spans, rows, heads, 2]
//   out    [1, rows, heads, WIDTH]
const int entry = thread_position_in_grid.x;
const int query = thread_position_in_grid.y;
const int spans = sums_shape[0];
const int all_queries = sums_shape[1] * sums_shape[2];

float highest = -INFINITY;
for (int span = 0; span < spans; span++) {
    highest = metal::max(highest, norms[2 * (span * all_queries + query)]);
}
float sum = 0.0f;
float total = 0.0f;
for (int span = 0; span < spans; span++) {
    const int slot = span * all_queries + query;
    const float fade = metal::precise::exp(norms[2 * slot] - highest);
    sum += fade * sums[slot * WIDTH + entry];
    total += fade * norms[2 * slot + 1];
}
out[query * WIDTH + entry] = static_cast<T>(sum / total);
