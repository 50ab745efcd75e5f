// Rows of inputs times their experts' MXFP4 weights.
//
// Widening nibbles to floats takes longer than reading them, so the products are of bytes. Each block of 32 inputs
// becomes 16-bit integers times a power of two, and each integer two signed bytes. A block's sum is exact, and blocks
// are added in order in fp32. A lane is an output. One row and many take the same steps.

#if defined(VNNI) || defined(NEON_DOT)
#define QUAD_DOT  // One instruction adds four products of bytes to a lane.
#endif

namespace {

constexpr int BLOCK = 32, BLOCK_BYTES = 16, QUADS = BLOCK / 4, PARTS = BLOCK / LANES;
constexpr int PACKED_BAND = 64;   // A task's outputs, whose scales for a block fill a cache line.
constexpr int PACKED_GROUP = 64;  // A task's rows, whose inputs stay in L2.
constexpr int OFFSET = 12;        // A code is twice its weight plus this, since one side of a product has no sign.
constexpr int PANELS = 2;         // Vectors of outputs that share each load of an input.
constexpr int STRIP = PANELS * LANES, BAND_PANELS = PACKED_BAND / LANES;

using Shorts = VectorOf<int16_t, 2 * LANES>::type;
using Wrapping = VectorOf<uint16_t, 2 * LANES>::type;
using Bytes = VectorOf<int8_t, 4 * LANES>::type;

// Adds the products of each lane's four codes and four digits: to the lane with QUAD_DOT, and else to its two halves.
// A half may wrap on the way, but what a block leaves in it is at most 16 * 12 * 128.
INLINE Words dot(Words acc, Words codes, Words digits) {
#if defined(VNNI) && defined(AVX512)
    return Words(_mm512_dpbusd_epi32(__m512i(acc), __m512i(codes), __m512i(digits)));
#elif defined(VNNI)
    return Words(_mm256_dpbusd_avx_epi32(__m256i(acc), __m256i(codes), __m256i(digits)));
#elif defined(NEON_DOT)
    return Words(vdotq_s32(int32x4_t(acc), int8x16_t(codes), int8x16_t(digits)));
#else
#if defined(AVX512)
    const Wrapping pairs = Wrapping(_mm512_maddubs_epi16(__m512i(codes), __m512i(digits)));
#elif defined(AVX2)
    const Wrapping pairs = Wrapping(_mm256_maddubs_epi16(__m256i(codes), __m256i(digits)));
#elif defined(__aarch64__)
    const int8x16_t a = int8x16_t(codes), b = int8x16_t(digits);
    const Wrapping pairs = Wrapping(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    const Shorts even = Shorts(Wrapping(digits) << 8) >> 8, odd = Shorts(digits) >> 8;
    const Wrapping pairs = Wrapping((Shorts(codes) & 255) * even + (Shorts(codes) >> 8) * odd);
#endif
    return Words(Wrapping(acc) + pairs);
#endif
}

// What `dot` has summed in each lane, times FACTOR.
template <int FACTOR>
INLINE Ints summed(Words acc) {
#if defined(QUAD_DOT)
    return Ints(acc) * FACTOR;
#elif defined(AVX512)
    return Ints(_mm512_madd_epi16(__m512i(acc), _mm512_set1_epi16(FACTOR)));
#elif defined(AVX2)
    return Ints(_mm256_madd_epi16(__m256i(acc), _mm256_set1_epi16(FACTOR)));
#else
    return ((Ints(acc << 16) >> 16) + (Ints(acc) >> 16)) * FACTOR;
#endif
}

// For the low nibble of each byte. VBMI reads six bits, for which its table repeats.
INLINE Words codes_of(Words nibbles) {
#ifndef VBMI
    nibbles &= 0x0f0f0f0f;
#endif
    const VectorOf<uint8_t, 16>::type table = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(VBMI)
    return Words(_mm512_permutexvar_epi8(__m512i(nibbles), _mm512_broadcast_i32x4(__m128i(table))));
#elif defined(AVX512)
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(nibbles)));
#elif defined(AVX2)
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
#elif defined(__aarch64__)
    return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles)));
#else
    const Bytes size = Bytes(nibbles) & 7, negative = Bytes(nibbles) > 7;
    const Bytes doubled = size + ((size - 4) & (size > 4)) + (2 & (size == 7));
    return Words((doubled ^ negative) - negative + OFFSET);
#endif
}

// One block from each of LANES / 4 places.
INLINE Words gathered(const char* from, int64_t stride) {
#if defined(AVX512)
    __m512i all = _mm512_castsi128_si512(load<__m128i>(from));
    all = _mm512_inserti32x4(all, load<__m128i>(from + stride), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(from + 2 * stride), 2);
    return Words(_mm512_inserti32x4(all, load<__m128i>(from + 3 * stride), 3));
#elif defined(AVX2)
    return Words(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(from)), load<__m128i>(from + stride), 1));
#else
    return load<Words>(from);
#endif
}

// Within each four lanes, takes runs of RUN from a and b in turn, starting at lane FROM.
template <int RUN, int FROM>
constexpr int zipped(int lane) {
    return lane / 4 * 4 + FROM + (RUN == 1 ? lane % 4 / 2 : lane % 2) + lane / RUN % 2 * LANES;
}

// A block of LANES outputs, one to a lane. A column holds eight inputs' weights.
struct Panel {
    Words columns[QUADS / 2];

    static INLINE Panel read(const char* from, int64_t stride) {
        Words rows[4];
        UNROLLED for (int n = 0; n < 4; n++) rows[n] = gathered(from + n * stride, 4 * stride);
        const Words a = shuffled<zipped<1, 0>>(rows[0], rows[1]), b = shuffled<zipped<1, 0>>(rows[2], rows[3]);
        const Words c = shuffled<zipped<1, 2>>(rows[0], rows[1]), d = shuffled<zipped<1, 2>>(rows[2], rows[3]);
        return {shuffled<zipped<2, 0>>(a, b), shuffled<zipped<2, 2>>(a, b), shuffled<zipped<2, 0>>(c, d),
                shuffled<zipped<2, 2>>(c, d)};
    }

    // Of a column's inputs, the even ones make a quad and the odd ones the next.
    INLINE Words codes(int quad) const { return codes_of(columns[quad / 2] >> quad % 2 * 4); }
};

// As `powers` in mxfp4.py.
INLINE Floats powers(const uint8_t* scales) {
#if defined(AVX512)
    const Ints bytes = Ints(_mm512_cvtepu8_epi32(load<__m128i>(scales)));
#elif defined(AVX2)
    const Ints bytes = Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)scales)));
#else
    const Ints bytes = __builtin_convertvector(load<VectorOf<uint8_t>::type>(scales), Ints);
#endif
    const Ints bits = bytes << 23, least = Ints{} + (1 << 22);
    return Floats(bits > least ? bits : least);
}

// Puts two vectors of inputs in the order of a `Panel`'s quads.
template <int FROM>
constexpr int by_quad(int lane) {
    return (FROM + lane) / 8 * 8 + (FROM + lane) / 4 % 2 + lane % 4 * 2;
}

// One byte of each of a block's integers.
struct Digits {
    int8_t quads[QUADS][4];
    uint32_t start;  // What `dot` starts from, to cancel the codes' offset.

    INLINE void set(const Ints* values) {
        Ints sums = {};
        UNROLLED for (int part = 0; part < PARTS; part++) sums += values[part];
        sums = -OFFSET * joined<LANES - 1 - 2>(sums, [](Ints a, Ints b) { return a + b; });  // A half of each quad.
#ifdef QUAD_DOT
        start = sums[0] + sums[2];
#else
        start = uint16_t(sums[0]) | uint32_t(sums[2]) << 16;
#endif
        const auto ints = load<VectorOf<int32_t, BLOCK>::type>(values);
        const auto shorts = __builtin_convertvector(ints, VectorOf<int16_t, BLOCK>::type);  // GCC halves at most.
        store(quads, __builtin_convertvector(shorts, VectorOf<int8_t, BLOCK>::type));
    }
};

// An input is (256 * high - low) * 2 * half_unit. That holds bf16 values down to 1/128 of the largest exactly.
struct Block {
    Digits high, low;
    float half_unit;  // If an input is not finite, nor is this, or any result of the row.

    // Leaves in `x` what the integers could not hold.
    void take(Floats* x) {
        Words sizes = Words{} + (16 << 23);
        UNROLLED for (int part = 0; part < PARTS; part++) {
            const Words size = Words(x[part]) & 0x7fffffff;
            sizes = size > sizes ? size : sizes;
        }
        const int64_t largest = joined<LANES - 1>(sizes, [](Words a, Words b) { return a > b ? a : b; })[0];
        const uint32_t power = min(largest + 0xffff, 0x7f800000) & 0x7f800000;  // Two digits reach 255 * 128.
        const float unit = load<float>(&power) * 0x1p-14f, inverse = 1 / unit;
        Ints wholes[PARTS], highs[PARTS], lows[PARTS];
        UNROLLED for (int part = 0; part < PARTS; part++) {
            const Floats shifted = x[part] * inverse + ROUNDER;
            wholes[part] = Ints(Words(shifted) << 16) >> 16;
            x[part] -= (shifted - ROUNDER) * unit;
        }
        UNROLLED for (int part = 0; part < PARTS; part++) {
            const Ints a = wholes[part & ~1], b = wholes[part | 1];
            const Ints whole = part % 2 ? shuffled<by_quad<LANES>>(a, b) : shuffled<by_quad<0>>(a, b);
            highs[part] = (whole + 127) >> 8;
            lows[part] = highs[part] * 256 - whole;
        }
        high.set(highs), low.set(lows), half_unit = unit / 2;
    }
};

// Adds a block to one row's sums. `codes(panel, quad)` gives the weights.
template <class Codes>
INLINE void add_block(const Block& x, Codes codes, const Floats (&scales)[PANELS], Floats* acc) {
    Words high[PANELS], low[PANELS];
    UNROLLED for (int n = 0; n < PANELS; n++) high[n] = Words{} + x.high.start, low[n] = Words{} + x.low.start;
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        const Words highs = in_register(Words{} + load<uint32_t>(x.high.quads[quad]));
        const Words lows = in_register(Words{} + load<uint32_t>(x.low.quads[quad]));
        UNROLLED for (int n = 0; n < PANELS; n++) {
            const Words some = codes(n, quad);
            high[n] = in_register(dot(high[n], some, highs));
            low[n] = in_register(dot(low[n], some, lows));
        }
    }
    UNROLLED for (int n = 0; n < PANELS; n++) {
        const Ints sum = summed<256>(high[n]) - summed<1>(low[n]);
        acc[n] = fma(__builtin_convertvector(sum, Floats) * x.half_unit, scales[n], acc[n]);
    }
}

// All blocks of STRIP outputs.
struct Strip {
    const char* weight;
    const uint8_t* scales;         // Adjacent by output.
    int64_t blocks, block_stride;  // The stride is the scales'.

    INLINE Panel panel(int n, int64_t block) const {
        const int64_t stride = blocks * BLOCK_BYTES;
        return Panel::read(weight + n * LANES * stride + block * BLOCK_BYTES, stride);
    }

    INLINE void read_scales(int64_t block, Floats (&to)[PANELS]) const {
        UNROLLED for (int n = 0; n < PANELS; n++) to[n] = powers(scales + block * block_stride + n * LANES);
    }

    // Fetches a block's share of what is read next, a little at each quad, since a burst stalls the products.
    // The next strip comes from memory as up to four streams, which is quicker than one. This strip's outputs are too
    // many streams for the processor to follow, so they take turns to be brought to L1, as do the scales.
    INLINE void look_ahead(int64_t block, int quad) const {
        constexpr int LINES = STRIP * BLOCK_BYTES / LINE, RUN = LINES > 4 ? LINES / 4 : 1, TURNS = LINE / BLOCK_BYTES;
        if (quad % (QUADS / LINES)) return;
        const int line = quad / (QUADS / LINES);
        const int64_t stride = blocks * BLOCK_BYTES, turn = block & (TURNS - 1);
        prefetch(weight + STRIP * stride + ((line / RUN * blocks + block) * RUN + line % RUN) * LINE);
        prefetch_to_l1(weight + (turn * LINES + line) * stride + (block - turn) * BLOCK_BYTES + 2 * LINE);
        if (line == 0) prefetch(scales + block * block_stride + STRIP + LINE);
        if (line == 1) prefetch_to_l1(scales + (block + TURNS) * block_stride);
    }
};

// One row leaves too little to do while a block is being read, so each is read during the products of the one before.
void multiply_one(const Strip strip, const Block* x, Floats* to) {
    Floats acc[PANELS] = {}, scales[PANELS];
    Panel now[PANELS], next[PANELS];
    UNROLLED for (int n = 0; n < PANELS; n++) next[n] = strip.panel(n, 0);
    for (int64_t block = 0; block < strip.blocks; block++) {
        UNROLLED for (int n = 0; n < PANELS; n++)
            now[n] = next[n], next[n] = strip.panel(n, min(block + 1, strip.blocks - 1));
        strip.read_scales(block, scales);
        auto codes = [&](int n, int quad) __attribute__((always_inline)) {
            if (!n) strip.look_ahead(block, quad);
            return now[n].codes(quad);
        };
        add_block(x[block], codes, scales, acc);
    }
    UNROLLED for (int n = 0; n < PANELS; n++) to[n] = acc[n];
}

// x is [blocks][rows] and acc [rows][BAND_PANELS].
void multiply_many(const Strip strip, const Block* x, int64_t rows, Floats* acc) {
    for (int64_t block = 0; block < strip.blocks; block++) {
        Words codes[PANELS][QUADS];
        Floats scales[PANELS];
        UNROLLED for (int quad = 0; quad < QUADS; quad++) strip.look_ahead(block, quad);
        UNROLLED for (int n = 0; n < PANELS; n++) {
            const Panel panel = strip.panel(n, block);
            UNROLLED for (int quad = 0; quad < QUADS; quad++) codes[n][quad] = panel.codes(quad);
        }
        strip.read_scales(block, scales);
        for (int64_t row = 0; row < rows; row++)
            add_block(*x++, [&](int n, int quad) { return codes[n][quad]; }, scales, acc + row * BAND_PANELS);
    }
}

// One linear layer of every expert.
struct Projection {
    Array weight, scales, bias;
};

struct Layout {
    int64_t outputs, blocks, expert_stride, output_stride, block_stride;  // The strides are the scales'.
};

struct Operands {
    Array x, sources, chosen, out;
};

// Row r of out [rows, outputs] is row `sources[r]` of x, or row r, through the expert `chosen[r]`. Those are sorted.
// Each input is the sum of `terms` integers.
struct Packed : Kernel, Operands, Projection, Layout {
    int64_t rows, terms;

    struct Group {
        int64_t row, count;  // Adjacent rows of one expert.
    };

    int64_t split(Group* groups) const {
        int64_t count = 0;
        for (int64_t row = 0, end = 0; row < rows; row += groups[count++].count) {
            while (end < rows && chosen.integer(end) == chosen.integer(row)) end++;
            groups[count] = {row, ceil_div(end - row, ceil_div(end - row, PACKED_GROUP / terms))};
        }
        return count;
    }

    // `in` is [blocks][rows][terms].
    void take(Group group, Block* in, Floats* wide) const {
        for (int64_t at = 0; at < group.count; at++) {
            const int64_t row = sources.data ? sources.integer(group.row + at) : group.row + at;
            x.read(row * blocks * BLOCK, blocks * BLOCK, wide);
            for (int64_t block = 0; block < blocks; block++)
                for (int64_t term = 0; term < terms; term++)
                    in[(block * group.count + at) * terms + term].take(wide + block * BLOCK / LANES);
        }
    }

    // Scales are read where they lie if they are adjacent by output, and otherwise from a copy in `spare`.
    Strip first_strip(int64_t expert, int64_t first, int64_t width, uint8_t* spare) const {
        const char* codes = weight.data + (expert * outputs + first) * blocks * BLOCK_BYTES;
        const uint8_t* from = (uint8_t*)scales.data + expert * expert_stride + first * output_stride;
        if (output_stride == 1 && width == PACKED_BAND) return {codes, from, blocks, block_stride};
        for (int64_t block = 0; block < blocks; block++)
            for (int64_t n = 0; n < PACKED_BAND; n++)
                spare[block * PACKED_BAND + n] = from[block * block_stride + min(n, width - 1) * output_stride];
        return {codes, spare, blocks, PACKED_BAND};
    }

    void band(Group group, const Block* in, int64_t first, Floats* scratch) const {
        const int64_t expert = chosen.integer(group.row), width = min(PACKED_BAND, outputs - first);
        const int64_t stride = blocks * BLOCK_BYTES;
        uint8_t* spare = (uint8_t*)scratch;
        const int64_t height = group.count * terms;
        Floats acc[PACKED_GROUP][BAND_PANELS], offsets[BAND_PANELS], results[BAND_PANELS];
        std::memset(acc, 0, height * sizeof *acc);
        Strip strip = first_strip(expert, first, width, spare);
        for (int64_t n = 0; n < width && blocks; n += STRIP, strip.weight += STRIP * stride, strip.scales += STRIP) {
            if (width - n < STRIP)  // The lanes past the last output must have something to read.
                strip.weight = (char*)std::memcpy(spare + blocks * PACKED_BAND, strip.weight, (width - n) * stride);
            Floats* sums = *acc + n / LANES;
            height == 1 ? multiply_one(strip, in, sums) : multiply_many(strip, in, height, sums);
        }
        bias.read(expert * outputs + first, width, offsets);
        for (int64_t row = 0; row < group.count; row++) {
            for (int64_t panel = 0; panel < vectors_of(width); panel++) {
                results[panel] = offsets[panel];
                for (int64_t term = 0; term < terms; term++) results[panel] += acc[row * terms + term][panel];
            }
            out.write((group.row + row) * outputs + first, width, results);
        }
    }

    bool run() const {
        const Scratch<Group> groups(rows);
        const Scratch<Block> in(rows * terms * blocks);
        if (!groups.data || !in.data) return false;
        const int64_t count = split(groups.data), bands = ceil_div(outputs, PACKED_BAND), size = rows * blocks * BLOCK;
        auto inputs_of = [&](int64_t group) { return in.data + groups.data[group].row * terms * blocks; };
        auto lay = [&](int64_t group, Floats* wide) { take(groups.data[group], inputs_of(group), wide); };
        auto product = [&](int64_t task, Floats* scratch) {
            band(groups.data[task / bands], inputs_of(task / bands), task % bands * PACKED_BAND, scratch);
        };
        const int64_t bytes = blocks * (PACKED_BAND + STRIP * BLOCK_BYTES);
        return parallel(count, 32 * size, blocks * BLOCK / LANES, lay) &&
               parallel(count * bands, size * outputs, bytes / sizeof(Floats), product);
    }
};

}  // namespace

EXPORT(packed, Packed)
