// Turns stored rows of `q`, `k` and `v` into the real values that they stand for.

inline void read_row(Element type, const u8* from, int count, float scale, float* to) {
  widen_row(type, from, count, to);
  if (scale == 1) return;
  for (int i = 0; i < count; ++i) to[i] *= scale;
}

struct Rotation {
  float cos;
  float sin;
};

/// For an angle in 2^-32 of a circle, to 2e-7. Unlike a call of std::sin, it vectorises.
inline Rotation rotation_by(u32 angle) {
  const u32 half_turn = (angle + 0x40000000) & 0x80000000;
  const float x = static_cast<float>(static_cast<int>(angle - half_turn)) *
                  (std::numbers::pi_v<float> * 0x1p-31F);
  float cos = 1;
  float sin = 1;
#pragma GCC unroll 6
  for (int n = 12; n > 0; n -= 2) {  // Taylor's series, for |x| <= pi / 2.
    cos = 1 - (cos * (x * x) * (1.0F / static_cast<float>(n * (n - 1))));
    sin = 1 - (sin * (x * x) * (1.0F / static_cast<float>(n * (n + 1))));
  }
  const float sign = half_turn == 0 ? 1.0F : -1.0F;
  return {sign * cos, sign * sin * x};
}

inline void rotate_row(const RopeTurns& rope, int position, int head_dim, float* row) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; ++i) {
    const auto [cos, sin] = rotation_by(static_cast<u32>(position) * rope.turns[i]);
    const float low = row[i];
    const float high = row[half + i];
    row[i] = (low * cos) - (high * sin);
    row[half + i] = (high * cos) + (low * sin);
  }
}
