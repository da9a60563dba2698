// Vector arithmetic for routine.inc, on GCC's and Clang's vector extensions, at kLanes floats.

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int;
using Bits [[gnu::vector_size(4 * kLanes)]] = u32;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Floats splat(float value) { return value - Floats{}; }

/// 2^x for x <= 0, to a relative 3e-7. NaN stays NaN. Results below 2^-100 become 0, which keeps
/// slow subnormals out of the products that follow.
inline Floats exp2_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  const Floats rounded = x + kRounder;
  const Floats y = (x - (rounded - kRounder)) * kLn2;
  Floats series = splat(1.0F / 720);  // Taylor's, for e^y with |y| <= ln(2) / 2.
  series = series * y + 1.0F / 120;
  series = series * y + 1.0F / 24;
  series = series * y + 1.0F / 6;
  series = series * y + 0.5F;
  series = series * y + 1.0F;
  series = series * y + 1.0F;
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<Bits>(rounded) + 127) << 23);
  return x < -100.0F ? Floats{} : series * power;
}

/// cap * tanh(x / cap), to a relative 1e-6.
inline Floats capped(Floats x, float cap) {
  const Floats y = x / cap;
  const Floats square = y * y;
  const Floats series = ((square * (-17.0F / 315) + 2.0F / 15) * square - 1.0F / 3) * square + 1.0F;
  const Floats decay = exp2_of_negative((y < 0.0F ? y : -y) * (2 * std::numbers::log2e_v<float>));
  const Floats size = cap * (1.0F - decay) / (1.0F + decay);  // It cancels for a small y.
  return square < 1.0F / 16 ? x * series : (y < 0.0F ? -size : size);
}

/// c[m][n] += sum over k of a[m * a_row + k * a_step] * b[k][n], for a block that stays in
/// registers. Rows of `b` and `c` hold kWidth vectors.
template <int kHeight, int kWidth>
inline void multiply_add(const float* a, std::ptrdiff_t a_row, std::ptrdiff_t a_step,
                         const Floats* b, int steps, Floats* c) {
  Floats sum[kHeight * kWidth] = {};
  for (int k = 0; k < steps; ++k, a += a_step, b += kWidth) {
#pragma GCC unroll 16
    for (int i = 0; i < kHeight * kWidth; ++i) sum[i] += a[i / kWidth * a_row] * b[i % kWidth];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kHeight * kWidth; ++i) c[i] += sum[i];
}
