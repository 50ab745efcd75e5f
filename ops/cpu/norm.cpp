// The residual add and RMSNorm.

namespace {

// weight is [width] and the others are [rows, width]. `residual` and `sum` may both be null.
struct AddRmsNorm : Kernel {
    Array x, residual, weight, normed, sum;
    int64_t rows, width;
    double eps;

    bool run() const {
        const int64_t count = vectors_of(width);
        return parallel(rows, 8 * rows * width, 2 * count, [&](int64_t row, Floats* values) {
            Floats *other = values + count, squares = {};
            x.read(row * width, width, values);
            if (residual.data) {
                residual.read(row * width, width, other);
                for (int64_t at = 0; at < count; at++) values[at] += other[at];
                sum.write(row * width, width, values);
                sum.read(row * width, width, values);  // Stock normalizes the rounded sum.
            }
            for (int64_t at = 0; at < count; at++) squares = fma(values[at], values[at], squares);
            const float inverse = 1 / __builtin_sqrtf(total(squares) / width + float(eps));
            weight.read(0, width, other);
            for (int64_t at = 0; at < count; at++) values[at] = values[at] * inverse * other[at];
            normed.write(row * width, width, values);
        });
    }
};

}  // namespace

EXPORT(add_rms_norm, AddRmsNorm)
