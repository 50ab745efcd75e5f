// The vectors that every kernel is written in. build.py joins the files, this one first, and picks the instructions.
//
// The compiler is told to fuse and reorder nothing, so each sum runs in the order that is written here and a lane's
// result cannot depend on the tile around it. A row's last, partial vector takes the same steps as the others.

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <new>
#include <utility>
#if defined(AVX2) || defined(AVX512)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

#if defined(AVX512)
constexpr int LANES = 16;
#elif defined(AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int LINE = 64, PAGE = 4096;
constexpr float INF = __builtin_inff();

// These are aligned to their size, as scratch memory is. A tensor's memory is not, and goes through `load`.
template <class T, int COUNT = LANES>
struct VectorOf {
    typedef T type __attribute__((vector_size(sizeof(T) * COUNT)));
};
using Floats = VectorOf<float>::type;
using Ints = VectorOf<int32_t>::type;
using Words = VectorOf<uint32_t>::type;

template <class T>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Left alone, the compiler loads a value again for each use, and regroups integer sums until they spill.
template <class V>
INLINE V in_register(V value) {
#if defined(AVX2) || (defined(AVX512) && defined(__AVX512F__))
    asm("" : "+v"(value));
#elif defined(__aarch64__)
    asm("" : "+w"(value));
#endif
    return value;
}

INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }  // Into L2.
INLINE void prefetch_to_l1(const void* line) { __builtin_prefetch(line, 0, 3); }

// One turn of a spin-wait.
INLINE void relax() {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t vectors_of(int64_t count) { return ceil_div(count, LANES); }

INLINE Floats splat(float value) { return value - Floats{}; }

// NaN in `a` stays.
INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

template <int (*PICK)(int), class V, int... LANE>
INLINE V shuffled(V a, V b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, PICK(LANE)...);
#else
    return __builtin_shuffle(a, b, Ints{PICK(LANE)...});
#endif
}

// Each lane is the one that PICK names, of a's lanes followed by b's.
template <int (*PICK)(int), class V>
INLINE V shuffled(V a, V b) {
    return shuffled<PICK>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int BIT>
constexpr int straight(int lane) {
    return lane & BIT ? LANES + lane : lane;
}

template <int BIT>
constexpr int crossed(int lane) {
    return straight<BIT>(lane) ^ BIT;
}

// Lane i is the sum of the lanes of `vectors[i]`, which are added in pairs.
template <int COUNT = LANES>
INLINE Floats totals(const Floats* vectors) {
    if constexpr (COUNT == 1) {
        return *vectors;
    } else {
        const Floats a = totals<COUNT / 2>(vectors), b = totals<COUNT / 2>(vectors + COUNT / 2);
        return shuffled<straight<COUNT / 2>>(a, b) + shuffled<crossed<COUNT / 2>>(a, b);
    }
}

template <int BIT>
constexpr int partner(int lane) {
    return lane ^ BIT;
}

// Each lane is joined with all those whose numbers differ from its own only in BITS.
template <int BITS, class V, class Join>
INLINE V joined(V lanes, Join join) {
    if constexpr (BITS == 0)
        return lanes;
    else
        return joined<(BITS & (BITS - 1))>(join(lanes, shuffled<partner<(BITS & -BITS)>>(lanes, lanes)), join);
}

float total(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

constexpr float ROUNDER = 0x1.8p23f;  // Adding it rounds to an integer, which is then in the sum's low bits.

// To within two units in the last place. It is 0 below -87, which keeps subnormals out, and stops growing at 88.
INLINE Floats exp(Floats x) {
    const Floats bounded = min(max(x, splat(-87)), splat(88));
    const Floats shifted = fma(bounded, splat(1.44269504f), splat(ROUNDER)), whole = shifted - ROUNDER;
    const Floats rest = fma(whole, splat(-0x1.7f7d1cp-20f), fma(whole, splat(-0x1.62e4p-1f), bounded));  // ln 2.
    constexpr float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 5040.f);
    UNROLLED for (float term : TAYLOR) series = fma(series, rest, splat(term));
    return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

}  // namespace
