// Tensors' elements to fp32 and back.

namespace {

enum Dtype : int64_t { BF16, FP16, FP32, INT8, UINT8, INT64, INT32 };  // As `CODES` in __init__.py.

constexpr int size_of(Dtype dtype) {
    return dtype == FP32 || dtype == INT32 ? 4 : dtype == INT64 ? 8 : dtype <= FP16 ? 2 : 1;
}

using Halves = VectorOf<uint16_t>::type;

template <Dtype DTYPE>
INLINE Floats widened(const char* from) {
    if constexpr (DTYPE == FP32) return load<Floats>(from);
#if defined(AVX512)
    if constexpr (DTYPE == BF16) return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
    if constexpr (DTYPE == FP16) return _mm512_cvtph_ps(load<__m256i>(from));
    return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))), Floats);
#elif defined(AVX2)
    if constexpr (DTYPE == BF16) {  // The broadcast is part of the load, which leaves one instruction to compute.
        const Words places = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                              0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
        return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(places)));
    }
    if constexpr (DTYPE == FP16) return _mm256_cvtph_ps(load<__m128i>(from));
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
    if constexpr (DTYPE == INT8)
        return __builtin_convertvector(__builtin_convertvector(load<VectorOf<int8_t>::type>(from), Ints), Floats);
    const Words bits = __builtin_convertvector(load<Halves>(from), Words), size = bits & 0x7fff;
    if constexpr (DTYPE == BF16) return Floats(bits << 16);
    const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    const Words normal = (size << 13) + (112 << 23);
    return Floats((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000) | (bits ^ size) << 16);
#endif
}

// To the nearest, and ties to even.
template <Dtype DTYPE>
INLINE auto narrowed(Floats values) {
    const Words bits = Words(values);
    if constexpr (DTYPE == FP32) {
        return values;
    } else if constexpr (DTYPE == BF16) {
        const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        return __builtin_convertvector(values == values ? rounded : Words{} + 0x7fc0, Halves);
    } else {
#if defined(AVX512)
        return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(AVX2)
        return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
        const Words size = bits & 0x7fffffff, subnormal = Words(Floats(size) + 0.5f) - 0x3f000000;
        const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
        const Words half = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : beyond;
        return __builtin_convertvector(half | (bits ^ size) >> 16, Halves);
#endif
    }
}

template <Dtype DTYPE>
void widen(const char* from, int64_t count, Floats* to, int64_t stride) {
    for (; count >= LANES; count -= LANES, from += LANES * size_of(DTYPE), to += stride) *to = widened<DTYPE>(from);
    if (!count) return;
    char last[sizeof(Floats)] = {};
    std::memcpy(last, from, count * size_of(DTYPE));
    *to = widened<DTYPE>(last);
}

template <Dtype DTYPE>
void narrow(const Floats* from, int64_t count, char* to) {
    for (; count >= LANES; count -= LANES, to += LANES * size_of(DTYPE)) store(to, narrowed<DTYPE>(*from++));
    if (!count) return;
    const auto last = narrowed<DTYPE>(*from);
    std::memcpy(to, &last, count * size_of(DTYPE));
}

// A tensor, as `run` in __init__.py passes it. Places are counted in elements.
struct Array {
    char* data;  // Null for None.
    Dtype dtype;

    char* at(int64_t place) const { return data + place * size_of(dtype); }
    int64_t& integer(int64_t place) const { return ((int64_t*)data)[place]; }

    // Fills every `stride`th vector of `to`, and the rest of the last one with zeros.
    __attribute__((noinline)) void read(int64_t place, int64_t count, Floats* to, int64_t stride = 1) const {
        (dtype == BF16 ? widen<BF16> : dtype == FP16 ? widen<FP16> : widen<FP32>)(at(place), count, to, stride);
    }

    __attribute__((noinline)) void write(int64_t place, int64_t count, const Floats* from) const {
        (dtype == BF16 ? narrow<BF16> : dtype == FP16 ? narrow<FP16> : narrow<FP32>)(from, count, at(place));
    }

    float number(int64_t place) const {
        Floats one;
        read(place, 1, &one);
        return one[0];
    }
};

}  // namespace
