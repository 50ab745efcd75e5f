// Sink attention over ranges of keys.
//
// A lane is one head of one query, and never meets another lane. It takes its keys one after another, and a key that it
// does not see leaves it as it was. The softmax has all scores at hand, since a running maximum would round differently
// wherever the keys were cut.

namespace {

constexpr int KEYS = 32;         // Widened at a time.
constexpr int TILE_VECTORS = 3;  // Of lanes in a task, unless one holds them all.

struct Strides {
    int64_t batch, head, position;
};

// The keys that each lane sees. The lanes that have no query see none.
template <int VECTORS>
struct Ranges {
    Ints start[VECTORS] = {}, end[VECTORS] = {};

    INLINE Ints sees(int vector, int32_t key) const { return (start[vector] <= key) & (key < end[vector]); }
};

// To acc [columns][VECTORS], adds lanes [steps][VECTORS] times `numbers`, for each step that `keeps` in a lane.
// Columns are taken a tile at a time, so there must be room for a whole number of eights.
template <int VECTORS, class Keeps>
INLINE void add_products(const Floats* lanes, int64_t steps, const float* numbers, int64_t step_stride,
                         int64_t column_stride, int64_t columns, Floats* sums, Keeps keeps) {
    constexpr int COLUMNS = VECTORS == 1 || LANES == 16 ? 8 : 4;
    for (int64_t first = 0; first < columns; first += COLUMNS, sums += COLUMNS * VECTORS) {
        Floats acc[COLUMNS][VECTORS];
        UNROLLED for (int column = 0; column < COLUMNS; column++)
            UNROLLED for (int at = 0; at < VECTORS; at++) acc[column][at] = sums[column * VECTORS + at];
        const float* from = numbers + first * column_stride;
        for (int64_t step = 0; step < steps; step++, from += step_stride) {
            UNROLLED for (int column = 0; column < COLUMNS; column++) {
                const Floats number = splat(from[column * column_stride]);
                UNROLLED for (int at = 0; at < VECTORS; at++) {
                    const Floats sum = fma(lanes[step * VECTORS + at], number, acc[column][at]);
                    acc[column][at] = keeps(at, step) ? sum : acc[column][at];
                }
            }
        }
        UNROLLED for (int column = 0; column < COLUMNS; column++)
            UNROLLED for (int at = 0; at < VECTORS; at++) sums[column * VECTORS + at] = acc[column][at];
    }
}

// q is [batch, kv_heads * group, queries, size] and k and v are [batch, kv_heads, keys, size], each with its strides.
// out is [batch, queries, kv_heads * group, size]. A query sees the keys from `starts` to before `ends`, which are
// [batch, queries].
struct Attention : Kernel {
    Array q, k, v, sinks, starts, ends, out;
    int64_t batch, queries, keys, kv_heads, group, size;
    Strides q_strides, k_strides, v_strides;
    double scale;

    int64_t start_of(int64_t token) const { return min(max(starts.integer(token), 0), keys); }
    int64_t end_of(int64_t token) const { return min(max(ends.integer(token), 0), keys); }
    int64_t padded_size() const { return ceil_div(size, 16) * 16; }

    // Widens up to KEYS keys or values, and says how many.
    int64_t widen(const Array& cache, int64_t place, int64_t stride, int64_t key, int64_t end, Floats* to) const {
        const int64_t count = min(KEYS, end - key), width = padded_size();
        if (stride == width && size == width)
            cache.read(place + key * stride, count * width, to);
        else
            for (int64_t at = 0; at < count; at++) cache.read(place + (key + at) * stride, size, to + at * width / LANES);
        return count;
    }

    // Scores become exp(score - row_max), and `row_sums` their sums with the sink's.
    template <int VECTORS>
    void softmax(Floats* scores, int64_t first, int64_t last, const Ranges<VECTORS>& ranges, const Floats* sink,
                 Floats* row_sums) const {
        using Doubles = VectorOf<double>::type;  // In fp32, a long row's small terms would be lost.
        for (int at = 0; at < VECTORS; at++) {
            Floats row_max = sink[at], *score = scores + at;
            for (int64_t key = first; key < last; key++, score += VECTORS) {
                *score = ranges.sees(at, key) ? *score * float(scale) : splat(-INF);
                row_max = max(row_max, *score);
            }
            Doubles row_sum = __builtin_convertvector(exp(sink[at] - row_max), Doubles);
            score = scores + at;
            for (int64_t key = first; key < last; key++, score += VECTORS)
                row_sum += __builtin_convertvector(*score = exp(*score - row_max), Doubles);
            row_sums[at] = __builtin_convertvector(row_sum, Floats);
        }
    }

    // The rows from `top`, of a KV head's [queries, group].
    template <int VECTORS>
    void tile(int64_t sequence, int64_t kv_head, int64_t top, Floats* scratch) const {
        constexpr int ROWS = VECTORS * LANES;
        const int64_t rows = min(ROWS, queries * group - top), width = padded_size();
        Floats *lanes = scratch, *wide = lanes + width * VECTORS, *scores = wide + KEYS * width / LANES;
        Floats sink[VECTORS] = {}, row_sums[VECTORS];
        float *const by_lane = (float*)lanes, *const numbers = (float*)wide;
        Ranges<VECTORS> ranges;
        int64_t first = keys, last = 0, all_from = 0, all_to = keys;  // What any row sees, and what all do.
        std::memset(lanes, 0, (scores - lanes) * sizeof(Floats));
        for (int64_t row = 0; row < rows; row++) {
            const int64_t query = (top + row) / group, head = kv_head * group + (top + row) % group;
            const int64_t start = start_of(sequence * queries + query), end = end_of(sequence * queries + query);
            q.read(sequence * q_strides.batch + head * q_strides.head + query * q_strides.position, size, wide);
            for (int64_t at = 0; at < size; at++) by_lane[at * ROWS + row] = numbers[at];
            ((float*)sink)[row] = sinks.number(head);
            if (start >= end) continue;
            ((int32_t*)ranges.start)[row] = start, ((int32_t*)ranges.end)[row] = end;
            first = min(first, start), last = max(last, end), all_from = max(all_from, start), all_to = min(all_to, end);
        }

        auto always = [](int, int64_t) { return true; };
        const int64_t k_place = sequence * k_strides.batch + kv_head * k_strides.head;
        for (int64_t key = first; key < last; key += KEYS) {
            const int64_t count = widen(k, k_place, k_strides.position, key, last, wide);
            Floats* some = scores + (key - first) * VECTORS;
            std::memset(some, 0, KEYS * VECTORS * sizeof(Floats));
            add_products<VECTORS>(lanes, size, numbers, 1, width, count, some, always);
        }
        softmax(scores, first, last, ranges, sink, row_sums);

        std::memset(lanes, 0, width * VECTORS * sizeof(Floats));
        const int64_t v_place = sequence * v_strides.batch + kv_head * v_strides.head;
        for (int64_t key = first, count; key < last; key += count) {
            const bool shared = all_from <= key && key < all_to;
            count = widen(v, v_place, v_strides.position, key, shared ? all_to : key < all_from ? all_from : last, wide);
            const Floats* weights = scores + (key - first) * VECTORS;
            auto seen = [&](int at, int64_t step) { return ranges.sees(at, key + step); };  // Zero times NaN is NaN.
            if (shared)
                add_products<VECTORS>(weights, count, numbers, width, 1, size, lanes, always);
            else
                add_products<VECTORS>(weights, count, numbers, width, 1, size, lanes, seen);
        }

        for (int at = 0; at < VECTORS; at++)
            for (int64_t column = 0; column < size; column++) {
                Floats& acc = lanes[column * VECTORS + at];
                acc = ranges.start[at] < ranges.end[at] ? acc / row_sums[at] : Floats{};
            }
        for (int64_t row = 0; row < rows; row++) {
            const int64_t token = sequence * queries + (top + row) / group;
            for (int64_t at = 0; at < size; at++) numbers[at] = by_lane[at * ROWS + row];
            out.write(((token * kv_heads + kv_head) * group + (top + row) % group) * size, size, wide);
        }
    }

    bool run() const {
        int64_t first = keys, last = 0, seen = 0;
        for (int64_t token = 0; token < batch * queries; token++) {
            first = min(first, start_of(token)), last = max(last, end_of(token));
            seen += max(end_of(token) - start_of(token), 0);
        }
        const int64_t rows = queries * group, vectors = rows <= LANES ? 1 : TILE_VECTORS, width = padded_size();
        const int64_t tiles = ceil_div(rows, vectors * LANES);
        const int64_t scratch = (width + max(last - first, 0) + KEYS) * vectors + KEYS * width / LANES;
        auto body = [&](int64_t task, Floats* memory) {
            const int64_t sequence = task / tiles / kv_heads, kv_head = task / tiles % kv_heads;
            const int64_t top = task % tiles * vectors * LANES;
            rows - top <= LANES ? tile<1>(sequence, kv_head, top, memory)
                                : tile<TILE_VECTORS>(sequence, kv_head, top, memory);
        };
        return parallel(batch * kv_heads * tiles, 2 * seen * kv_heads * group * size, scratch, body);
    }
};

}  // namespace

EXPORT(attention, Attention)
