// Joins the spans of tree_attention.metal into one softmax. One thread per entry of the result.
//   sums, norms, forest, table  as there
//   out                         [1, all rows, HEADS, WIDTH]
const int entry = thread_position_in_grid.x;
const int head = thread_position_in_grid.y;
const int row = thread_position_in_grid.z;
int sequence = 0;
while (row >= forest[sequence + 1]) {
    sequence++;
}
const auto own = table + 2 + 6 * sequence;
const int spans = own[1];
const int first = (own[2] + row - forest[sequence]) * HEADS + head;
const int per_span = (forest[sequence + 1] - forest[sequence]) * HEADS;

float highest = -INFINITY;
for (int span = 0; span < spans; span++) {
    highest = metal::max(highest, norms[2 * (first + span * per_span)]);
}
float sum = 0.0f;
float total = 0.0f;
for (int span = 0; span < spans; span++) {
    const int slot = first + span * per_span;
    const float fade = metal::precise::exp(norms[2 * slot] - highest);
    sum += fade * sums[slot * WIDTH + entry];
    total += fade * norms[2 * slot + 1];
}
out[(row * HEADS + head) * WIDTH + entry] = static_cast<T>(sum / total);
