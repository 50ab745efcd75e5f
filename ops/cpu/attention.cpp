// Sink attention for a few bf16 queries. It is compiled after product.cpp, whose dense product gives the scores.

namespace {

// Scores become weights, which leave out the sink's share.
void softmax(float* scores, int64_t count, float scale, float sink) {
    float peak = sink, mass = 0;
    for (int64_t key = 0; key < count; key++) peak = std::max(peak, scores[key] *= scale);
    for (int64_t key = 0; key < count; key++) mass += scores[key] = std::exp(scores[key] - peak);
    mass += std::exp(sink - peak);
    for (int64_t key = 0; key < count; key++) scores[key] /= mass;
}

// Adds one key's values to a head's sums, which are in the order of `Dense`'s inputs.
void mix(const Words* values, float weight, Floats* sums, int64_t blocks) {
    for (int64_t block = 0; block < blocks; block++, sums += 2 * Dense::PARTS)
        for (int part = 0; part < Dense::PARTS; part++, values++) {
            sums[part] += evens(*values) * weight;
            sums[part + Dense::PARTS] += odds(*values) * weight;
        }
}

}  // namespace

// q and out are [batch, queries, kv_heads, group, size], and k and v [batch, kv_heads, keys, size] with one set of
// strides. A query sees the keys from `starts` to before `ends`, which are [batch, queries].
extern "C" void attention(const Bf16* q, const Bf16* k, const Bf16* v, const float* sinks, const int64_t* starts,
                          const int64_t* ends, Bf16* out, double scale, int64_t batch, int64_t queries,
                          int64_t kv_heads, int64_t group, int64_t size, int64_t batch_stride, int64_t head_stride,
                          int64_t key_stride, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < batch * queries * kv_heads; task++) {
        const int64_t token = task / kv_heads, kv_head = task % kv_heads, width = group * size, blocks = size / BLOCK;
        const int64_t count = std::max<int64_t>(ends[token] - starts[token], 0);
        const int64_t offset = token / queries * batch_stride + kv_head * head_stride + starts[token] * key_stride;
        auto row_of = [&](const Bf16* cache, int64_t key) { return (const Words*)(cache + offset + key * key_stride); };
        const std::vector<float> inputs = Dense::ordered(q + task * width, width);
        std::vector<float> weights(group * count), sums(width);
        for (int64_t first = 0; first < count; first += BAND)
            band([&](int64_t key) { return Dense{row_of(k, key), (const Floats*)inputs.data(), blocks}; }, first, 0,
                 group, weights.data(), count);
        for (int64_t head = 0; head < group; head++)
            softmax(weights.data() + head * count, count, scale, sinks[kv_head * group + head]);
        for (int64_t key = 0; key < count; key++)
            for (int64_t head = 0; head < group; head++)
                mix(row_of(v, key), weights[head * count + key], (Floats*)&sums[head * size], blocks);
        for (int64_t at = 0; at < width; at++) out[task * width + at] = narrowed(sums[Dense::place(at)]);
    }
}
