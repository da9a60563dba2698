// Scalar types and arithmetic shared by host and device code. Device code has no standard library.
#pragma once

#ifdef __CUDACC__
#define PW_INLINE __device__ __forceinline__
#define PW_UNROLL _Pragma("unroll")
#define PW_NO_UNROLL _Pragma("unroll 1")
#else
#define PW_INLINE inline
#define PW_UNROLL
#define PW_NO_UNROLL
#endif

namespace pagewarp {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

/// The floating-point formats that kernels read and write.
enum class Element : int { kF16, kBF16, kE4M3, kE5M2, kF32 };

constexpr bool is_fp8(Element type) { return type == Element::kE4M3 || type == Element::kE5M2; }

constexpr int element_bytes(Element type) {
  if (type == Element::kF32) return 4;
  return is_fp8(type) ? 1 : 2;
}

/// N values that move between memory and registers in one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

/// A TMA descriptor: opaque bytes that the driver encodes and the hardware reads.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

/// For a >= 0 and b > 0.
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// The least n for which 2^n is at least `value`.
constexpr int log2_of(int value) {
  int bits = 0;
  while ((i64{1} << bits) < value) ++bits;
  return bits;
}

/// Divides numbers in [0, 2^31) by a run-time constant, with one multiplication and a shift.
struct Divisor {
  int value;
  u32 multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    const int bits = log2_of(value);
    const u64 power = u64{1} << (31 + bits);
    return {value, static_cast<u32>(ceil_div(power, static_cast<u64>(value))), 31 + bits};
  }

  [[nodiscard]] constexpr int quotient(int n) const {
    return static_cast<int>((u64{static_cast<u32>(n)} * multiplier) >> shift);
  }
};

}  // namespace pagewarp
