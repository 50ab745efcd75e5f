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

    // Positions run on from one row of `length` to the next.
    int64_t place(int64_t at_head, int64_t at, int64_t length) const {
        return at / length * batch + at_head * head + at % length * position;
    }
};

// As in ops/attention/table.py.
constexpr int PAGE_COLUMNS = 16;
struct Entry {
    int64_t row, first, past, count, origin, stop;
};

// Its queries are `count` tokens from `token` on. Its columns before `past` lie in the pages that the block table lists
// from `row` on, and the others in k and v from `key` on.
struct Sequence {
    int64_t token, count, key, past = 0, row = 0;
};

struct Task {
    Sequence sequence;
    int64_t kv_head, top;  // `top` is its first row of the KV head's [queries, group].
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
// [batch, queries]. Or else a `table` has an `Entry` for each query, and the earlier keys lie in the `pool`,
// whose keys and values are each [kv_heads, slots, size]. A `window` of 0 is none.
struct Attention : Kernel {
    Array q, k, v, sinks, out, starts, ends, table, pool, block_table;
    int64_t batch, queries, keys, kv_heads, group, size, window, stores, listed_pages, page_stride;
    Strides q_strides, k_strides, v_strides;
    double scale;

    const Entry& entry(int64_t token) const { return ((Entry*)table.data)[token]; }
    Array old(bool values) const { return {(char*)pool.integer(values), k.dtype}; }
    int64_t old_head_stride() const { return pool.integer(2); }
    int64_t padded_size() const { return ceil_div(size, 16) * 16; }

    // The first column that a query sees, and one past the last.
    std::pair<int64_t, int64_t> range(const Sequence& sequence, int64_t query) const {
        const int64_t token = sequence.token + query, after = sequence.past + query + 1;
        if (!table.data) return {min(max(starts.integer(token), 0), keys), min(max(ends.integer(token), 0), keys)};
        return {max(entry(token).origin, window ? max(after - window, 0) : 0), min(entry(token).stop, after)};
    }

    // Negative if the column has no page.
    int64_t slot_of(const Sequence& sequence, int64_t column) const {
        const uint64_t at = sequence.row + column / PAGE_COLUMNS;
        const int64_t page = at < uint64_t(listed_pages) ? ((int32_t*)block_table.data)[at * page_stride] : -1;
        return (page + 1) * PAGE_COLUMNS * size <= old_head_stride() ? page * PAGE_COLUMNS + column % PAGE_COLUMNS : -1;
    }

    void store_new(const Sequence& sequence, int64_t query) const {
        const int64_t slot = slot_of(sequence, sequence.past + query), at = sequence.key + query;
        for (int64_t head = 0; head < kv_heads && slot >= 0; head++) {
            const int64_t place = head * old_head_stride() + slot * size, bytes = size * size_of(k.dtype);
            std::memcpy(old(false).at(place), k.at(k_strides.place(head, at, keys)), bytes);
            std::memcpy(old(true).at(place), v.at(v_strides.place(head, at, keys)), bytes);
        }
    }

    // Widens up to KEYS keys or values, and says how many.
    int64_t widen(const Task& task, bool values, int64_t key, int64_t end, Floats* to) const {
        const Sequence& sequence = task.sequence;
        const int64_t count = min(KEYS, end - key), width = padded_size(), head = task.kv_head;
        for (int64_t last = key + count, run; key < last; key += run, to += run * width / LANES) {
            const bool is_old = key < sequence.past;
            const Strides& strides = values ? v_strides : k_strides;
            const Array from = is_old ? old(values) : (values ? v : k);
            const int64_t at = sequence.key + key - sequence.past, stride = is_old ? size : strides.position;
            const int64_t slot = is_old ? slot_of(sequence, key) : 0;
            run = is_old ? min(sequence.past - key, PAGE_COLUMNS - key % PAGE_COLUMNS) : keys - at % keys;
            run = min(run, last - key);  // Keys that lie one stride apart.
            const int64_t place = is_old ? head * old_head_stride() + slot * size : strides.place(head, at, keys);
            if (slot < 0)
                std::memset(to, 0, run * width * sizeof(float));
            else if (stride == width && size == width)
                from.read(place, run * width, to);
            else
                for (int64_t n = 0; n < run; n++) from.read(place + n * stride, size, to + n * width / LANES);
        }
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

    template <int VECTORS>
    void tile(const Task& task, Floats* scratch) const {
        constexpr int ROWS = VECTORS * LANES;
        const auto& [sequence, kv_head, top] = task;
        const int64_t rows = min(ROWS, sequence.count * group - top), width = padded_size();
        Floats *lanes = scratch, *wide = lanes + width * VECTORS, *scores = wide + KEYS * width / LANES;
        Floats sink[VECTORS] = {}, row_sums[VECTORS];
        float *const by_lane = (float*)lanes, *const numbers = (float*)wide;
        Ranges<VECTORS> ranges;
        int64_t first = INT32_MAX, last = 0, all_from = 0, all_to = INT32_MAX;  // What any row sees, and what all do.
        std::memset(lanes, 0, (scores - lanes) * sizeof(Floats));
        for (int64_t row = 0; row < rows; row++) {
            const int64_t query = (top + row) / group, head = kv_head * group + (top + row) % group;
            const auto [start, end] = range(sequence, query);
            q.read(q_strides.place(head, sequence.token + query, queries), size, wide);
            for (int64_t at = 0; at < size; at++) by_lane[at * ROWS + row] = numbers[at];
            ((float*)sink)[row] = sinks.number(head);
            if (start >= end) continue;
            ((int32_t*)ranges.start)[row] = start, ((int32_t*)ranges.end)[row] = end;
            first = min(first, start), last = max(last, end), all_from = max(all_from, start), all_to = min(all_to, end);
        }

        auto always = [](int, int64_t) { return true; };
        for (int64_t key = first; key < last; key += KEYS) {
            const int64_t count = widen(task, false, key, last, wide);
            Floats* some = scores + (key - first) * VECTORS;
            std::memset(some, 0, KEYS * VECTORS * sizeof(Floats));
            add_products<VECTORS>(lanes, size, numbers, 1, width, count, some, always);
        }
        softmax(scores, first, last, ranges, sink, row_sums);

        std::memset(lanes, 0, width * VECTORS * sizeof(Floats));
        for (int64_t key = first, count; key < last; key += count) {
            const bool shared = all_from <= key && key < all_to;
            count = widen(task, true, key, shared ? all_to : key < all_from ? all_from : last, wide);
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
            const int64_t token = sequence.token + (top + row) / group;
            for (int64_t at = 0; at < size; at++) numbers[at] = by_lane[at * ROWS + row];
            out.write(((token * kv_heads + kv_head) * group + (top + row) % group) * size, size, wide);
        }
    }

    Sequence sequence_at(int64_t token) const {
        if (!table.data) return {token, queries, token / queries * keys};
        int64_t end = token + 1;
        while (end < batch * queries && entry(end).first != end) end++;
        return {token, end - token, token, entry(token).past, entry(token).row};
    }

    bool run() const {
        constexpr int ROWS = TILE_VECTORS * LANES;
        const int64_t tokens = batch * queries, width = padded_size();
        const Scratch<Task> tasks(kv_heads * ((table.data ? tokens : batch) + tokens * group / ROWS));
        if (!tasks.data) return false;
        int64_t count = 0, span = 0, seen = 0, vectors = 1;
        for (int64_t token = 0; token < tokens;) {
            const Sequence sequence = sequence_at(token);
            int64_t first = INT32_MAX, last = 0;
            for (int64_t query = 0; query < sequence.count; query++, token++) {
                const auto [start, end] = range(sequence, query);
                first = min(first, start), last = max(last, end), seen += max(end - start, 0);
                if (stores && query < entry(token).count) store_new(sequence, query);
            }
            span = max(span, last - first), vectors = sequence.count * group > LANES ? TILE_VECTORS : vectors;
            for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
                for (int64_t top = 0; top < sequence.count * group; top += ROWS)
                    tasks.data[count++] = {sequence, kv_head, top};
        }
        auto body = [&](int64_t at, Floats* memory) {
            const Task& task = tasks.data[at];
            task.sequence.count * group - task.top <= LANES ? tile<1>(task, memory) : tile<TILE_VECTORS>(task, memory);
        };
        const int64_t scratch = (width + span + KEYS) * vectors + KEYS * width / LANES;
        return parallel(count, 2 * seen * kv_heads * group * size, scratch, body);
    }
};

}  // namespace

EXPORT(attention, Attention)
