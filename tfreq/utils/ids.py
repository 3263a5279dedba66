"""The reserved ids and the table sizes on which the data and the models agree."""

# Every vocabulary and embedding table reserves its first rows for these ids.
PADDING = 0
UNKNOWN = 1
NUM_RESERVED_IDS = 2  # the number of reserved ids, and so the id of the first vocabulary entry

# The size of a field's embedding table: `rows`, or `(rows, ids per value)` for a multi-valued
# feature, or `(rows, 1, dimensions)` for precomputed vectors such as those of texts.
type FieldSize = int | tuple[int, int] | tuple[int, int, int]
