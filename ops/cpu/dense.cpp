// Rows of inputs times plain weights, which are widened in registers.
//
// Each pair of a row and an output has one vector of sums, which takes the inputs in order. Its lanes are added last.
// So the result is the same for every tile's shape, and wherever the inputs are cut into slices.

namespace {

constexpr int DENSE_BAND = 48, DENSE_GROUP = 96;  // A task's outputs and rows. Their sums and weights stay in L2.
constexpr int TILE_ROWS = 6;
constexpr int SLICE = 18 * 1024 / sizeof(Floats);  // Vectors of a tile's inputs that stay in L1.
constexpr int DENSE_CHUNK = 4 * DENSE_GROUP;       // Rows that are widened at a time.

// As many as give the sums three quarters of the registers.
constexpr int tile_outputs(int rows) { return rows == 1 ? 8 : (rows <= 3 ? 4 : 2) * (LANES == 16 && rows > 3 ? 2 : 1); }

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

template <class Format, int ROWS>
void multiply(const Slice& slice) {
    constexpr int OUTPUTS = tile_outputs(ROWS);
    for (int64_t first = 0; first < slice.outputs; first += OUTPUTS) {
        const char* from[OUTPUTS];
        Floats acc[ROWS][OUTPUTS], *const kept = slice.acc + first;
        UNROLLED for (int n = 0; n < OUTPUTS; n++) {
            from[n] = slice.weight + min(first + n, slice.outputs - 1) * slice.stride;
            UNROLLED for (int row = 0; row < ROWS; row++)
                acc[row][n] = slice.first ? Floats{} : kept[row * DENSE_BAND + n];
        }
        const Floats* x = slice.x;
        for (int64_t at = 0, end = slice.steps * Format::BYTES; at < end; at += Format::BYTES, x += ROWS) {
            Floats weights[OUTPUTS];
            UNROLLED for (int n = 0; n < OUTPUTS; n++) weights[n] = Format::weights(from[n] + at);
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int n = 0; n < OUTPUTS; n++) acc[row][n] = Format::add(acc[row][n], weights[n], x[row]);
        }
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int n = 0; n < OUTPUTS; n++) kept[row * DENSE_BAND + n] = acc[row][n];
    }
}

struct Tiles {
    int64_t bytes;  // Of an output's weights in a step.
    void (*by_rows[TILE_ROWS])(const Slice&);
};

template <class F>
constexpr Tiles TILES = {
    F::BYTES, {multiply<F, 1>, multiply<F, 2>, multiply<F, 3>, multiply<F, 4>, multiply<F, 5>, multiply<F, 6>}};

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

    // The sums of `count` rows, for `width` outputs from `first`.
    void accumulate(const Floats* in, int64_t count, int64_t first, int64_t width, Floats* acc) const {
        const Tiles& forms = tiles();
        const int64_t all = steps(), whole = stride() / forms.bytes;
        auto add = [&](int64_t step, int64_t length, const char* from, int64_t stride) {
            for (int64_t row = 0; row < count; row += TILE_ROWS) {
                const int64_t height = min(TILE_ROWS, count - row);
                const Floats* some = in + row * all + step * height;
                forms.by_rows[height - 1]({some, from, stride, width, length, step == 0, acc + row * DENSE_BAND});
            }
        };
        const char* from = weight.at(first * inputs);
        const int64_t length = count > TILE_ROWS ? ceil_div(whole, whole * TILE_ROWS / SLICE + 1) : whole;
        for (int64_t step = 0; step < whole; step += length)
            add(step, min(length, whole - step), from + step * forms.bytes, stride());
        if (whole == all) return;
        Floats last[DENSE_BAND] = {};
        for (int64_t n = 0; n < width; n++)
            std::memcpy(last + n, from + n * stride() + whole * forms.bytes, stride() - whole * forms.bytes);
        add(whole, 1, (const char*)last, sizeof(Floats));
    }

    void band(const Floats* in, int64_t row, int64_t count, int64_t first, Floats* acc) const {
        const int64_t width = min(DENSE_BAND, outputs - first);
        Floats factors[DENSE_BAND / LANES], offsets[DENSE_BAND / LANES], results[DENSE_BAND / LANES];
        if (scales.data) scales.read(first, width, factors);
        if (bias.data) bias.read(first, width, offsets);
        if (width % LANES || !inputs) std::memset(acc, 0, count * DENSE_BAND * sizeof(Floats));
        accumulate(in, count, first, width, acc);
        for (int64_t end = row + count; row < end; row++, acc += DENSE_BAND) {
            for (int64_t at = 0; at < vectors_of(width); at++) {
                results[at] = totals(acc + at * LANES);
                if (scales.data) results[at] *= factors[at];
                if (bias.data) results[at] += offsets[at];
            }
            out.write(row * outputs + first, width, results);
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
            auto product = [&](int64_t task, Floats* acc) {
                const int64_t top = task % groups * DENSE_GROUP;
                band(in.data + top * all, base + top, min(DENSE_GROUP, count - top), task / groups * DENSE_BAND, acc);
            };
            if (!parallel(ceil_div(count, TILE_ROWS), count * inputs, 0, lay) ||
                !parallel(bands * groups, count * inputs * outputs, min(count, DENSE_GROUP) * DENSE_BAND, product))
                return false;
        }
        return true;
    }
};

}  // namespace

EXPORT(linear, Linear)
