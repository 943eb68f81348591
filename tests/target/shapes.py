"""Trees for tests, as lists of parents."""

from hypothesis import strategies as st

# Not in order of depth. Rows 0 to 2 are a path that is already in place.
BUSHY = [-1, 0, 1, 0, 3, 1, 0, 4]


def trees(max_rows):
    def of_size(rows):
        return st.tuples(st.just(-1), *(st.integers(0, row) for row in range(rows - 1))).map(list)

    return st.integers(1, max_rows).flatmap(of_size)


def path_to(row, parents):
    return [] if row < 0 else [*path_to(parents[row], parents), row]
