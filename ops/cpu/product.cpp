// Rows of fp32 inputs times MXFP4 or bf16 weights, which are widened in registers. __init__.py calls it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__AVX2__) && !defined(PLAIN)
#define AVX2
#include <immintrin.h>
#endif

namespace {

constexpr int BLOCK = 32, BLOCK_BYTES = 16, LANES = 8, MOST_ROWS = 4;
constexpr int BAND = 64;     // Outputs in a task: their scales fill a cache line, and their weights stay in L2.
constexpr int AHEAD = 1024;  // Bytes of weights that are prefetched.
using Floats = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Words = uint32_t __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

float total(const Floats& v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

// One output's bf16 weights. Of each 16 inputs, the even ones come first.
struct Dense {
    const Words* pairs;
    const Floats* x;
    int64_t count;

    template <int ROWS>
    void multiply(int64_t first, float* out, int64_t outputs) const {
        Floats sums[ROWS][2] = {};
        for (int64_t at = 0; at < 2 * count; at += 2) {
            __builtin_prefetch((const char*)(pairs + at) + AHEAD);
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++)
                for (int half = 0; half < 2; half++) {
                    const Floats* in = x + ((first + row) * 2 * count + at + half) * 2;
                    sums[row][half] +=
                        Floats(pairs[at + half] << 16) * in[0] + Floats(pairs[at + half] & 0xffff0000) * in[1];
                }
        }
        for (int row = 0; row < ROWS; row++) out[row * outputs] = total(sums[row][0] + sums[row][1]);
    }
};

// Two blocks of inputs as 16-bit integers, since widening nibbles to floats takes longer than reading them.
// Each lane has 8 adjacent inputs and a power of two of its own, so bf16 inputs down to 1/128 of the largest are exact.
struct alignas(32) Span {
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

    template <int ROWS, int BLOCKS>
    __attribute__((always_inline)) void add(int64_t block, const Span* in, Floats (&sums)[ROWS]) const {
        const float first = factors[scales[block * BAND]], second = factors[scales[(block + BLOCKS - 1) * BAND]];
        const int64_t spans = (count + 1) / 2;
        Words nibbles = {};
        std::memcpy(&nibbles, bytes + block * BLOCK_BYTES, BLOCKS * BLOCK_BYTES);
        __builtin_prefetch(bytes + block * BLOCK_BYTES + AHEAD);
#ifdef AVX2
        const __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)DOUBLED));
        const __m256i low = _mm256_shuffle_epi8(table, __m256i(nibbles & 0x0f0f0f0f));
        const __m256i high = _mm256_shuffle_epi8(table, __m256i(nibbles >> 4 & 0x0f0f0f0f)),
                      odd = _mm256_set1_epi16(-256);
        const __m256i parts[] = {_mm256_slli_epi16(low, 8), _mm256_slli_epi16(high, 8), low & odd, high & odd};
        const Floats factor = _mm256_blend_ps(_mm256_set1_ps(first), _mm256_set1_ps(second), 0xf0);
#pragma GCC unroll 4
        for (int row = 0; row < ROWS; row++, in += spans) {
            auto part = [&](int at) { return Words(_mm256_madd_epi16(parts[at], ((const __m256i*)in->values)[at])); };
            sums[row] +=
                _mm256_cvtepi32_ps(__m256i(part(0) + part(1) + part(2) + part(3))) * factor * *(const Floats*)in->units;
        }
#else
        for (int row = 0; row < ROWS; row++, in += spans)
            for (int lane = 0; lane < LANES; lane++) {
                int32_t sum = 0;
                for (int at = 0; at < 8; at++)
                    sum += DOUBLED[nibbles[lane] >> 4 * at & 15] * in->values[at % 4][lane][at / 4];
                sums[row][lane] += sum * 256 * (lane < LANES / 2 ? first : second) * in->units[lane];
            }
#endif
    }

    template <int ROWS>
    void multiply(int64_t first, float* out, int64_t outputs) const {
        Floats sums[ROWS] = {};
        const Span* in = x + first * ((count + 1) / 2);
        for (int64_t block = 0; block + 1 < count; block += 2) add<ROWS, 2>(block, in++, sums);
        if (count % 2) add<ROWS, 1>(count - 1, in, sums);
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

// x is [rows, count * 32] and out is [rows, outputs].
extern "C" void dense(const Floats* x, const Words* weight, float* out, int64_t rows, int64_t outputs, int64_t count,
                      int64_t threads) {
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t first = 0; first < outputs; first += BAND)
        band([&](int64_t n) { return Dense{weight + n * 2 * count, x, count}; }, first, 0, rows, out, outputs);
}

// Rows with the same expert are adjacent. Each is multiplied as a sum of `terms` rows of integers, which uses up x.
// out is [rows, terms, outputs].
extern "C" void packed(float* x, const int64_t* experts, const uint8_t* blocks, const uint8_t* scales,
                       const float* factors, float* out, int64_t rows, int64_t terms, int64_t outputs, int64_t count,
                       int64_t expert_stride, int64_t output_stride, int64_t block_stride, int64_t threads) {
    std::vector<int64_t> starts;
    for (int64_t row = 0; row <= rows; row++)
        if (row == 0 || row == rows || experts[row] != experts[row - 1]) starts.push_back(row);
    const int64_t bands = (outputs + BAND - 1) / BAND, tasks = (starts.size() - 1) * bands, spans = (count + 1) / 2;
    std::vector<Span> inputs(rows * terms * spans);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < terms * spans; at++) {
                const int64_t block = at % spans * 2;
                inputs[row * terms * spans + at].take(x + (row * count + block) * BLOCK,
                                                      block + 1 < count ? LANES : LANES / 2);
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
