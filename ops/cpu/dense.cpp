// Rows of inputs times plain weights, which are widened in registers.
//
// Each pair of a row and an output has one vector of sums, which takes the inputs in order. Its lanes are added last.
// So the result is the same for every tile's shape, and wherever the inputs are cut into slices.

namespace {

constexpr int DENSE_BAND = 48, DENSE_GROUP = 96;  // A task's outputs, whose weights stay in L2, and its rows.
constexpr int TILE_ROWS = 6;
constexpr int SLICE = 18 * 1024 / sizeof(Floats);  // Vectors of a tile's inputs that stay in L1.
constexpr int DENSE_CHUNK = 4 * DENSE_GROUP;       // Rows that are widened at a time.
constexpr int AHEAD = LANES == 16 ? 1024 : 2048;   // Bytes between a weight's prefetch and its use.

// As many as give the sums three quarters of the registers. Memory is no faster for more than four streams.
constexpr int tile_outputs(int rows) { return rows <= 3 || LANES == 16 ? 4 : 2; }

template <Dtype DTYPE>
struct Widening {
    static constexpr int BYTES = LANES * size_of(DTYPE);
    static INLINE Floats weights(const char* from) { return widened<DTYPE>(from); }
    static INLINE Floats add(Floats acc, Floats weights, Floats x) { return fma(weights, x, acc); }
};

#ifdef BF16_PRODUCTS
// Each lane holds two bf16. Their products are exact, and are summed in fp32.
struct Pairs {
    static constexpr int BYTES = sizeof(Floats);
    static INLINE Floats weights(const char* from) { return load<Floats>(from); }
    static INLINE Floats add(Floats acc, Floats weights, Floats x) {
        return _mm512_dpbf16_ps(acc, __m512bh(weights), __m512bh(x));
    }
};
#endif

// Some steps along the inputs, for a few rows and a band of outputs.
struct Slice {
    const Floats* x;  // [steps][rows]
    const char* weight;
    int64_t stride, outputs, steps;  // The stride is an output's, in bytes.
    bool first;
    Floats* acc;  // [rows][DENSE_BAND]
};

// A tile's outputs lie far apart, so that each reads on where the tile before it stopped: a few long streams.
// Once the weights are in the cache, it is the next slice of inputs that is fetched ahead.
template <class Format, int ROWS, bool STREAMS>
void multiply(const Slice& slice) {
    constexpr int OUTPUTS = tile_outputs(ROWS), APART = DENSE_BAND / OUTPUTS;
    const int64_t end = slice.steps * Format::BYTES;
    const char* next_inputs = (const char*)(slice.x + slice.steps * ROWS);
    for (int64_t first = 0; first < min(APART, slice.outputs); first++) {
        const char* from[OUTPUTS];
        Floats acc[ROWS][OUTPUTS], *const kept = slice.acc + first;
        UNROLLED for (int n = 0; n < OUTPUTS; n++) {
            from[n] = slice.weight + min(first + n * APART, slice.outputs - 1) * slice.stride;
            UNROLLED for (int row = 0; row < ROWS; row++)
                acc[row][n] = slice.first ? Floats{} : kept[row * DENSE_BAND + n * APART];
        }
        const Floats* x = slice.x;
        for (int64_t at = 0; at < end; at += Format::BYTES) {
            if constexpr (STREAMS) {
                UNROLLED for (int n = 0; n < OUTPUTS; n++) prefetch_to_l1(from[n] + at + AHEAD);
            } else {
                prefetch(next_inputs += ROWS * sizeof(Floats) / APART);
            }
            Floats weights[OUTPUTS];
            UNROLLED for (int n = 0; n < OUTPUTS; n++) weights[n] = Format::weights(from[n] + at);
            UNROLLED for (int row = 0; row < ROWS; row++) {
                const Floats inputs = in_register(*x++);
                UNROLLED for (int n = 0; n < OUTPUTS; n++) acc[row][n] = Format::add(acc[row][n], weights[n], inputs);
            }
        }
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int n = 0; n < OUTPUTS; n++) kept[row * DENSE_BAND + n * APART] = acc[row][n];
    }
}

struct Tiles {
    int64_t bytes;  // Of an output's weights in a step.
    void (*by_rows[TILE_ROWS])(const Slice&);  // For the rows that meet the weights first.
    void (*cached)(const Slice&);              // For a whole tile of the later ones.
};

template <class F>
constexpr Tiles TILES = {
    F::BYTES,
    {multiply<F, 1, true>, multiply<F, 2, true>, multiply<F, 3, true>, multiply<F, 4, true>, multiply<F, 5, true>,
     multiply<F, 6, true>},
    multiply<F, TILE_ROWS, false>};

// x is [rows, inputs], weight [outputs, inputs] and out [rows, outputs]. `scales` and `bias` may be null.
struct Linear : Kernel {
    Array x, weight, scales, bias, out;
    int64_t rows, outputs, inputs;

    const Tiles& tiles() const {
#ifdef BF16_PRODUCTS
        if (x.dtype == BF16 && weight.dtype == BF16) return TILES<Pairs>;
#endif
        static constexpr const Tiles* BY_DTYPE[] = {&TILES<Widening<BF16>>, &TILES<Widening<FP16>>,
                                                    &TILES<Widening<FP32>>, &TILES<Widening<INT8>>};
        return *BY_DTYPE[weight.dtype];
    }

    int64_t stride() const { return inputs * size_of(weight.dtype); }
    int64_t steps() const { return ceil_div(stride(), tiles().bytes); }

    // Lays a row into every `count`th vector of `to`.
    void take(int64_t row, Floats* to, int64_t count) const {
        if (tiles().bytes == LANES * size_of(weight.dtype)) return x.read(row * inputs, inputs, to, count);
        for (int64_t at = 0; at < stride(); at += sizeof(Floats), to += count) {
            *to = Floats{};
            std::memcpy(to, x.at(row * inputs) + at, min(sizeof(Floats), stride() - at));
        }
    }

    // The sums of a tile's rows, for `width` outputs from `first`.
    void accumulate(const Floats* in, int64_t height, bool cached, int64_t first, int64_t width, Floats* acc) const {
        const Tiles& forms = tiles();
        const int64_t whole = stride() / forms.bytes;
        const auto form = cached ? forms.cached : forms.by_rows[height - 1];
        const char* from = weight.at(first * inputs);
        const int64_t length = cached ? ceil_div(whole, whole * TILE_ROWS / SLICE + 1) : whole;
        for (int64_t step = 0; step < whole; step += length) {
            const int64_t count = min(length, whole - step);
            form({in + step * height, from + step * forms.bytes, stride(), width, count, !step, acc});
        }
        if (whole == steps()) return;
        Floats last[DENSE_BAND] = {};
        for (int64_t n = 0; n < width; n++)
            std::memcpy(last + n, from + n * stride() + whole * forms.bytes, stride() - whole * forms.bytes);
        form({in + whole * height, (const char*)last, sizeof(Floats), width, 1, !whole, acc});
    }

    void band(const Floats* in, int64_t row, int64_t count, int64_t first) const {
        const int64_t width = min(DENSE_BAND, outputs - first);
        Floats factors[DENSE_BAND / LANES], offsets[DENSE_BAND / LANES], results[DENSE_BAND / LANES];
        Floats acc[TILE_ROWS][DENSE_BAND];
        if (scales.data) scales.read(first, width, factors);
        if (bias.data) bias.read(first, width, offsets);
        if (width % LANES || !inputs) std::memset(acc, 0, sizeof acc);
        for (int64_t top = 0; top < count; top += TILE_ROWS) {
            const int64_t height = min(TILE_ROWS, count - top);
            accumulate(in + top * steps(), height, top && height == TILE_ROWS, first, width, *acc);
            for (int64_t n = 0; n < height; n++) {
                for (int64_t at = 0; at < vectors_of(width); at++) {
                    results[at] = totals(acc[n] + at * LANES);
                    if (scales.data) results[at] *= factors[at];
                    if (bias.data) results[at] += offsets[at];
                }
                out.write((row + top + n) * outputs + first, width, results);
            }
        }
    }

    bool run() const {
        const int64_t all = steps(), bands = ceil_div(outputs, DENSE_BAND);
        const Scratch<Floats> in(min(rows, DENSE_CHUNK) * all);  // [tile][step][row of the tile]
        if (!in.data) return false;
        for (int64_t base = 0; base < rows; base += DENSE_CHUNK) {
            const int64_t count = min(DENSE_CHUNK, rows - base), groups = ceil_div(count, DENSE_GROUP);
            auto lay = [&](int64_t tile, Floats*) {
                const int64_t top = tile * TILE_ROWS, height = min(TILE_ROWS, count - top);
                for (int64_t row = 0; row < height; row++) take(base + top + row, in.data + top * all + row, height);
            };
            auto product = [&](int64_t task, Floats*) {
                const int64_t top = task % groups * DENSE_GROUP;
                band(in.data + top * all, base + top, min(DENSE_GROUP, count - top), task / groups * DENSE_BAND);
            };
            if (!parallel(ceil_div(count, TILE_ROWS), count * inputs, 0, lay) ||
                !parallel(bands * groups, count * inputs * outputs, 0, product))
                return false;
        }
        return true;
    }
};

}  // namespace

EXPORT(linear, Linear)
