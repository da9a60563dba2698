// Vector arithmetic for cpu_routine.inc, on GCC's and Clang's vector extensions, at kLanes floats.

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

/// Converts a row of 16-bit floats, whose length is a multiple of 8.
inline void widen_row(Element element, const u8* from, int count, float* to) {
  constexpr int kStep = std::min(kLanes, 8);
  using Halves [[gnu::vector_size(2 * kStep)]] = u16;
  using Words [[gnu::vector_size(4 * kStep)]] = int;
  using Wide [[gnu::vector_size(4 * kStep)]] = float;
  for (int i = 0; i < count; i += kStep, from += sizeof(Halves)) {
    Halves halves;
    std::memcpy(&halves, from, sizeof(halves));
    const Words bits = __builtin_convertvector(halves, Words);
    Words wide = bits << 16;
    if (element == Element::kF16) {
      const Words size = bits & 0x7fff;
      const Words normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
      const Wide subnormal = __builtin_convertvector(size, Wide) * 0x1p-24F;
      wide = (wide ^ (size << 16)) | (size < 0x400 ? reinterpret_cast<Words>(subnormal) : normal);
    }
    std::memcpy(to + i, &wide, sizeof(wide));
  }
}

/// Rounds to the nearest 16-bit float, ties to even. Each result is the low half of its lane.
inline Bits narrow(Element element, Floats values) {
  const auto bits = reinterpret_cast<Bits>(values);
  const Bits size = bits & 0x7fffffff;
  Bits rounded = (size + 0x7fff + ((size >> 16) & 1)) >> 16;
  if (element == Element::kF16) {
    const Bits normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // The last place of 0.5 is 2^-24, as is that of a subnormal.
    const Bits subnormal = reinterpret_cast<Bits>(reinterpret_cast<Floats>(size) + 0.5F) & 0x7ff;
    rounded = size < (113 << 23) ? subnormal : (normal < 0x7c00 ? normal : Bits{} + 0x7c00);
  }
  return size > 0x7f800000 ? Bits{} + 0x7fff : rounded | ((bits >> 16) & 0x8000);
}
