// The experts' two products and the steps around them. A route is one of a token's choices of an expert.

namespace {

// logits is [tokens, experts], and weights and indices are [tokens, top_k].
struct TopKSoftmax : Kernel {
    Array logits, weights, indices;
    int64_t tokens, experts, top_k;

    void choose(int64_t token, Floats* scratch) const {
        Floats* best = scratch + vectors_of(experts);
        float *all = (float*)scratch, *values = (float*)best;
        int64_t* chosen = &indices.integer(token * top_k);
        auto beats = [](float a, float b) { return a > b || (a != a && b == b); };  // NaN is best, as in torch.topk.
        logits.read(token * experts, experts, scratch);
        best[vectors_of(top_k) - 1] = splat(-INF);
        for (int64_t expert = 0; expert < experts; expert++) {
            int64_t at = min(expert, top_k);
            for (; at > 0 && beats(all[expert], values[at - 1]); at--)
                if (at < top_k) values[at] = values[at - 1], chosen[at] = chosen[at - 1];
            if (at < top_k) values[at] = all[expert], chosen[at] = expert;
        }
        const float row_max = values[0];
        Floats sums = {};
        for (int64_t at = 0; at < vectors_of(top_k); at++) sums += best[at] = exp(best[at] - row_max);
        for (int64_t at = 0; at < vectors_of(top_k); at++) best[at] /= total(sums);
        weights.write(token * top_k, top_k, best);
    }

    bool run() const {
        auto body = [&](int64_t token, Floats* scratch) { choose(token, scratch); };
        return !top_k || parallel(tokens, 64 * tokens * experts, 2 * vectors_of(experts), body);
    }
};

// Sorts the routes by expert. `sorted` is [3, routes]: each row's expert, each row's token, and each route's row.
// A route to no expert has the row -1. The rows that are left over have the expert -1.
struct Sort : Kernel {
    Array indices, sorted;
    int64_t routes, top_k, experts;

    bool run() const {
        const Scratch<int64_t> next(experts + 1);
        if (!next.data) return false;
        auto is_routed = [&](int64_t route) { return uint64_t(indices.integer(route)) < uint64_t(experts); };
        std::memset(next.data, 0, (experts + 1) * sizeof(int64_t));
        std::memset(sorted.data, -1, 3 * routes * sizeof(int64_t));
        for (int64_t route = 0; route < routes; route++)
            if (is_routed(route)) next.data[indices.integer(route) + 1]++;
        for (int64_t expert = 0; expert < experts; expert++) next.data[expert + 1] += next.data[expert];
        for (int64_t route = 0; route < routes; route++) {
            if (!is_routed(route)) continue;
            const int64_t row = sorted.integer(2 * routes + route) = next.data[indices.integer(route)]++;
            sorted.integer(row) = indices.integer(route);
            sorted.integer(routes + row) = route / top_k;
        }
        return true;
    }
};

template <int FROM>
constexpr int alternate(int lane) {
    return 2 * lane + FROM;
}

// Both are fp32. gate_up is [rows, 2 * width] and out [rows, width], and the width is whole blocks.
struct Swiglu : Kernel {
    Array gate_up, out;
    int64_t rows, width;
    double alpha, limit;

    bool run() const {
        const Floats slope = splat(-alpha), most = splat(limit);
        return parallel(rows, 32 * rows * width, 0, [&](int64_t row, Floats*) {
            for (int64_t at = row * width; at < (row + 1) * width; at += LANES) {
                const Floats a = load<Floats>(gate_up.at(2 * at)), b = load<Floats>(gate_up.at(2 * at + LANES));
                const Floats gate = min(shuffled<alternate<0>>(a, b), most);
                const Floats up = min(max(shuffled<alternate<1>>(a, b), -most), most);
                store(out.at(at), gate / (1 + exp(slope * gate)) * (up + 1));
            }
        });
    }
};

// Each token's weighted sum of the fp32 `results` [rows, width], in the order of its routes. `rows_of` is `Sort`'s.
// A `residual` is added after the rounding that stock gives the sum.
struct Combine : Kernel {
    Array results, rows_of, weights, residual, out;
    int64_t tokens, top_k, width;

    bool run() const {
        return parallel(tokens, 4 * tokens * top_k * width, 2 * width / LANES, [&](int64_t token, Floats* acc) {
            std::memset(acc, 0, width * sizeof(float));
            for (int64_t route = token * top_k; route < (token + 1) * top_k; route++) {
                if (rows_of.integer(route) < 0) continue;
                const char* from = results.at(rows_of.integer(route) * width);
                const Floats weight = splat(weights.number(route));
                for (int64_t at = 0; at < width / LANES; at++)
                    acc[at] = fma(load<Floats>(from + at * sizeof(Floats)), weight, acc[at]);
            }
            out.write(token * width, width, acc);
            if (!residual.data) return;
            out.read(token * width, width, acc), residual.read(token * width, width, acc + width / LANES);
            for (int64_t at = 0; at < width / LANES; at++) acc[at] += acc[width / LANES + at];
            out.write(token * width, width, acc);
        });
    }
};

// The experts, in one call: with the weights pushing Python out of the caches, each return to it is slow. A caller that
// adds to the products runs one stage at a time. The first two stages each leave a product at the start of `work`, and
// the second keeps its inputs from `hidden_at` on. `sorted` is `Sort`'s.
struct Experts : Kernel {
    Array x, indices, weights, sorted, work, residual, out;
    Projection gate_up, down;
    Layout gate_up_layout, down_layout;
    int64_t tokens, top_k, experts, terms, hidden_at, first_stage, last_stage;
    double alpha, limit;

    bool run() const {
        const int64_t routes = tokens * top_k, inner = down_layout.blocks * BLOCK, width = down_layout.outputs;
        const Array sources = {sorted.at(routes), INT64}, rows_of = {sorted.at(2 * routes), INT64};
        const Array hidden = {work.at(hidden_at), FP32};
        auto skips = [&](int stage) { return stage < first_stage || last_stage < stage; };
        if (!skips(0) && !Sort{*this, indices, sorted, routes, top_k, experts}.run()) return false;
        int64_t rows = routes;
        while (rows && sorted.integer(rows - 1) < 0) rows--;
        const Packed first = {*this, {x, sources, sorted, work}, gate_up, gate_up_layout, rows, terms};
        const Packed second = {*this, {hidden, {}, sorted, work}, down, down_layout, rows, terms};
        return (skips(0) || first.run()) &&
               (skips(1) || (Swiglu{*this, work, hidden, rows, inner, alpha, limit}.run() && second.run())) &&
               (skips(2) || Combine{*this, work, rows_of, weights, residual, out, tokens, top_k, width}.run());
    }
};

}  // namespace

EXPORT(top_k_softmax, TopKSoftmax)
EXPORT(experts, Experts)
