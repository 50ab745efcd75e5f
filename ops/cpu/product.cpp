// Rows of inputs times MXFP4 or bf16 weights, which are widened in registers. __init__.py calls it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__AVX512BW__) && !defined(NO_AVX512) && !defined(NO_AVX)
#define AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && !defined(NO_AVX)
#define AVX2
#include <immintrin.h>
#endif

namespace {

#ifdef AVX512
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
constexpr int BLOCK = 32, BLOCK_BYTES = 16, BLOCK_LANES = 4, SPAN_BLOCKS = LANES / BLOCK_LANES, MOST_ROWS = 4;
constexpr int BAND = 64;  // Outputs in a task: their scales fill a cache line, and their weights stay in L2.
constexpr int PAGE = 4096, LINE = 64, STREAMS = 4;
using Floats = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Words = uint32_t __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
using Bf16 = uint16_t;

float widened(Bf16 value) {
    const uint32_t bits = uint32_t(value) << 16;
    float wide;
    std::memcpy(&wide, &bits, sizeof wide);
    return wide;
}

// Each word is a pair of bf16.
Floats evens(const Words& pairs) { return Floats(pairs << 16); }
Floats odds(const Words& pairs) { return Floats(pairs & 0xffff0000); }

Bf16 narrowed(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
}

float total(const Floats& v) {
#ifdef AVX512
    return _mm512_reduce_add_ps(v);
#else
    return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
#endif
}

int64_t spans_of(int64_t blocks) { return (blocks + SPAN_BLOCKS - 1) / SPAN_BLOCKS; }

// For each line that is read, fetches one of the next few pages, taking them in turn. A core reads several pages at
// once faster than one. Packed weights gain nothing from this, since unpacking limits them.
void prefetch_next_pages(const void* reading) {
    const uintptr_t offset = uintptr_t(reading) % (STREAMS * PAGE), line = offset / LINE;
    const uintptr_t next = uintptr_t(reading) - offset + STREAMS * PAGE;
    __builtin_prefetch((const void*)(next + line % STREAMS * PAGE + line / STREAMS * LINE), 0, 2);
}

// One output's bf16 weights.
struct Dense {
    static constexpr int PARTS = BLOCK / 2 / LANES;  // Vectors of weights in a block.
    const Words* pairs;
    const Floats* x;
    int64_t count;

    // Where an input lies in `x`: of each block, the even ones come first.
    static size_t place(size_t at) { return at - at % BLOCK + at % 2 * (BLOCK / 2) + at % BLOCK / 2; }

    static std::vector<float> ordered(const Bf16* inputs, int64_t size) {
        std::vector<float> x(size);
        for (int64_t at = 0; at < size; at++) x[place(at)] = widened(inputs[at]);
        return x;
    }

    template <int ROWS>
    void multiply(int64_t first, float* out, int64_t outputs) const {
        Floats sums[ROWS][PARTS] = {};
        for (int64_t block = 0; block < count; block++) {
            const Words* weights = pairs + block * PARTS;
            prefetch_next_pages(weights);
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++)
                for (int part = 0; part < PARTS; part++) {
                    const Floats* in = x + ((first + row) * count + block) * 2 * PARTS + part;
                    sums[row][part] += evens(weights[part]) * in[0] + odds(weights[part]) * in[PARTS];
                }
        }
        for (int row = 0; row < ROWS; row++) {
            for (int part = 1; part < PARTS; part++) sums[row][0] += sums[row][part];
            out[row * outputs] = total(sums[row][0]);
        }
    }
};

// A vector's worth of inputs as 16-bit integers, since widening nibbles to floats takes longer than reading them.
// Each lane has 8 adjacent inputs and a power of two of its own, so bf16 inputs down to 1/128 of the largest are exact.
struct alignas(4 * LANES) Span {
    int16_t values[4][LANES][2];  // [input % 4][lane][input / 4 % 2]
    float units[LANES];

    // Leaves in `x` what the integers could not hold.
    void take(float* x, int lanes) {
        for (int lane = 0; lane < lanes; lane++, x += 8) {
            uint32_t bits[8], largest = 16 << 23;
            std::memcpy(bits, x, sizeof bits);
            for (uint32_t each : bits) largest = std::max(largest, each & 0x7f800000);
            std::memcpy(&units[lane], &largest, 4);
            const float unit = units[lane] *= 0x1p-14f, inverse = 1 / unit;  // If infinite, so is the result, or NaN.
            for (int at = 0; at < 8; at++) {
                const float scaled = x[at] * inverse,
                            whole = scaled == scaled ? std::min(std::rint(scaled), 32767.f) : 0;
                values[at % 4][lane][at / 4] = whole;
                x[at] -= whole * unit;
            }
        }
    }
};

// One output's MXFP4 weights. A code stands for 512 times its value, which `factors` undoes along with the scale.
struct Packed {
    static constexpr int8_t DOUBLED[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const uint8_t *bytes, *scales;
    const float* factors;
    const Span* x;
    int64_t count;

    // For each lane, the sum of its 8 codes times its 8 inputs.
    static Floats products(const Words& nibbles, const Span& in) {
#if defined(AVX512)
        const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)DOUBLED));
        const __m512i table = _mm512_slli_epi16(_mm512_cvtepi8_epi16(twice), 8);  // The lookup reads a fifth bit.
        __m512i sum = {};
#pragma GCC unroll 4
        for (int at = 0; at < 4; at++) {
            const __m512i codes = _mm512_permutexvar_epi16(__m512i(nibbles >> 4 * at), table);
#ifdef __AVX512VNNI__
            sum = _mm512_dpwssd_epi32(sum, codes, ((const __m512i*)in.values)[at]);
#else
            sum = _mm512_add_epi32(sum, _mm512_madd_epi16(codes, ((const __m512i*)in.values)[at]));
#endif
        }
        return _mm512_cvtepi32_ps(sum);
#elif defined(AVX2)
        const __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)DOUBLED));
        const __m256i low = _mm256_shuffle_epi8(table, __m256i(nibbles & 0x0f0f0f0f));
        const __m256i high = _mm256_shuffle_epi8(table, __m256i(nibbles >> 4 & 0x0f0f0f0f)),
                      odd = _mm256_set1_epi16(-256);
        const __m256i parts[] = {_mm256_slli_epi16(low, 8), _mm256_slli_epi16(high, 8), low & odd, high & odd};
        auto part = [&](int at) { return Words(_mm256_madd_epi16(parts[at], ((const __m256i*)in.values)[at])); };
        return _mm256_cvtepi32_ps(__m256i(part(0) + part(1) + part(2) + part(3)));
#else
        Floats sums;
        for (int lane = 0; lane < LANES; lane++) {
            int32_t sum = 0;
            for (int at = 0; at < 8; at++)
                sum += DOUBLED[nibbles[lane] >> 4 * at & 15] * in.values[at % 4][lane][at / 4];
            sums[lane] = sum * 256;
        }
        return sums;
#endif
    }

    // The span that starts at `block` has `blocks` of them.
    template <int ROWS>
    __attribute__((always_inline)) void add(int64_t block, int blocks, const Span* in, Floats (&sums)[ROWS]) const {
        auto factor_of = [&](int at) { return factors[scales[(block + std::min(at, blocks - 1)) * BAND]]; };
        const uint8_t* from = bytes + block * BLOCK_BYTES;
        __builtin_prefetch(from + PAGE);
#ifdef AVX512
        const Words nibbles = Words(_mm512_maskz_loadu_epi32((1 << blocks * BLOCK_LANES) - 1, from));
        Floats factor = _mm512_set1_ps(factor_of(0));
#pragma GCC unroll 4
        for (int at = 1; at < SPAN_BLOCKS; at++)
            factor = _mm512_mask_mov_ps(factor, 0xf << at * BLOCK_LANES, _mm512_set1_ps(factor_of(at)));
#else
        Words nibbles = {};
        std::memcpy(&nibbles, from, (blocks == 1 ? 1 : 2) * BLOCK_BYTES);
        const float a = factor_of(0), b = factor_of(1);
        const Floats factor = {a, a, a, a, b, b, b, b};
#endif
#pragma GCC unroll 4
        for (int row = 0; row < ROWS; row++, in += spans_of(count))
            sums[row] += products(nibbles, *in) * factor * *(const Floats*)in->units;
    }

    template <int ROWS>
    void multiply(int64_t first, float* out, int64_t outputs) const {
        Floats sums[ROWS] = {};
        const Span* in = x + first * spans_of(count);
        int64_t block = 0;
        for (; block + SPAN_BLOCKS <= count; block += SPAN_BLOCKS) add<ROWS>(block, SPAN_BLOCKS, in++, sums);
        if (block < count) add<ROWS>(block, count - block, in, sums);
        for (int row = 0; row < ROWS; row++) out[row * outputs] = total(sums[row]);
    }
};

// The outputs of the band that starts at `first`, for the rows from `row` to before `end`.
template <class WeightsOf>
void band(WeightsOf weights_of, int64_t first, int64_t row, int64_t end, float* out, int64_t outputs) {
    using W = decltype(weights_of(0));
    constexpr decltype(&W::template multiply<1>) FORMS[] = {&W::template multiply<1>, &W::template multiply<2>,
                                                            &W::template multiply<3>, &W::template multiply<4>};
    for (; row < end; row += MOST_ROWS)
        for (int64_t n = first; n < std::min(first + BAND, outputs); n++)
            (weights_of(n).*FORMS[std::min<int64_t>(end - row, MOST_ROWS) - 1])(row, out + row * outputs + n, outputs);
}

}  // namespace

// x is [rows, count * 32] and out is [rows, outputs]. `bias` may be null.
extern "C" void dense(const Bf16* x, const Words* weight, const Bf16* bias, Bf16* out, int64_t rows, int64_t outputs,
                      int64_t count, int64_t threads) {
    const std::vector<float> inputs = Dense::ordered(x, rows * count * BLOCK);
#pragma omp parallel num_threads(threads)
    {
        std::vector<float> sums(rows * BAND);
#pragma omp for schedule(guided)
        for (int64_t first = 0; first < outputs; first += BAND) {
            const int64_t width = std::min<int64_t>(BAND, outputs - first);
            auto weights_of = [&](int64_t n) {
                return Dense{weight + (first + n) * Dense::PARTS * count, (const Floats*)inputs.data(), count};
            };
            band(weights_of, 0, 0, rows, sums.data(), width);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t n = 0; n < width; n++)
                    out[row * outputs + first + n] =
                        narrowed(sums[row * width + n] + (bias ? widened(bias[first + n]) : 0));
        }
    }
}

// Rows with the same expert are adjacent. Each is multiplied as a sum of `terms` rows of integers, which uses up x.
// out is [rows, terms, outputs].
extern "C" void packed(float* x, const int64_t* experts, const uint8_t* blocks, const uint8_t* scales,
                       const float* factors, float* out, int64_t rows, int64_t terms, int64_t outputs, int64_t count,
                       int64_t expert_stride, int64_t output_stride, int64_t block_stride, int64_t threads) {
    std::vector<int64_t> starts;
    for (int64_t row = 0; row <= rows; row++)
        if (row == 0 || row == rows || experts[row] != experts[row - 1]) starts.push_back(row);
    const int64_t bands = (outputs + BAND - 1) / BAND, tasks = (starts.size() - 1) * bands, spans = spans_of(count);
    std::vector<Span> inputs(rows * terms * spans);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < terms * spans; at++) {
                const int64_t block = at % spans * SPAN_BLOCKS, blocks = std::min<int64_t>(count - block, SPAN_BLOCKS);
                inputs[row * terms * spans + at].take(x + (row * count + block) * BLOCK, blocks * BLOCK_LANES);
            }
        std::vector<uint8_t> near(count * BAND);  // Where they lie, each of an output's scales is on another page.
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < tasks; task++) {
            const int64_t row = starts[task / bands], end = starts[task / bands + 1], expert = experts[row];
            const int64_t first = task % bands * BAND, width = std::min<int64_t>(BAND, outputs - first);
            for (int64_t block = 0; block < count; block++) {
                const uint8_t* from = scales + expert * expert_stride + first * output_stride + block * block_stride;
                __builtin_prefetch(from + 2 * BAND * output_stride, 0, 2);
                if (output_stride == 1 && width == BAND)
                    std::memcpy(&near[block * BAND], from, BAND);
                else
                    for (int64_t n = 0; n < width; n++) near[block * BAND + n] = from[n * output_stride];
            }
            auto weights_of = [&](int64_t n) {
                return Packed{blocks + (expert * outputs + n) * count * BLOCK_BYTES, &near[n - first], factors,
                              inputs.data(), count};
            };
            band(weights_of, first, row * terms, end * terms, out, outputs);
        }
    }
}
