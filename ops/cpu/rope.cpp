// The rotary embedding, which pairs each head's first half with its second.

namespace {

// x and out are [tokens, heads, 2, half]. cos and sin are [positions, half], and repeat along the tokens.
struct Rotate : Kernel {
    Array x, cos, sin, out;
    int64_t tokens, positions, heads, half;

    bool run() const {
        const int64_t count = vectors_of(half);
        return parallel(tokens, 16 * tokens * heads * half, 4 * count, [&](int64_t token, Floats* cosines) {
            Floats *sines = cosines + count, *first = sines + count, *second = first + count;
            cos.read(token % positions * half, half, cosines);
            sin.read(token % positions * half, half, sines);
            for (int64_t head = token * heads; head < (token + 1) * heads; head++) {
                x.read(2 * head * half, half, first);
                x.read((2 * head + 1) * half, half, second);
                for (int64_t at = 0; at < count; at++) {
                    const Floats a = first[at], b = second[at];
                    first[at] = a * cosines[at] - b * sines[at];
                    second[at] = b * cosines[at] + a * sines[at];
                }
                out.write(2 * head * half, half, first);
                out.write((2 * head + 1) * half, half, second);
            }
        });
    }
};

}  // namespace

EXPORT(rotate, Rotate)
