// Arithmetic and conversions. Each word of the output is one function of three words of the input.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/bits.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "kernels/args.h"

namespace pagewarp::test {

/// NVRTC's own functions, which a user's attention variant may call.
PW_INLINE float call_builtin(Builtin which, float x, float y) {
  const int i = static_cast<int>(x);
  const int j = static_cast<int>(y);
  // clang-format off
  switch (which) {
    case Builtin::kExp: return expf(x);
    case Builtin::kExp2: return exp2f(x);
    case Builtin::kLog: return logf(x);
    case Builtin::kLog2: return log2f(x);
    case Builtin::kLog1p: return log1pf(x);
    case Builtin::kTanh: return tanhf(x);
    case Builtin::kSqrt: return sqrtf(x);
    case Builtin::kRsqrt: return rsqrtf(x);
    case Builtin::kFabs: return fabsf(y);
    case Builtin::kFmin: return fminf(x, y);
    case Builtin::kFmax: return fmaxf(x, y);
    case Builtin::kFma: return fmaf(x, y, x);
    case Builtin::kPow: return powf(x, y);
    case Builtin::kSin: return sinf(x);
    case Builtin::kCos: return cosf(x);
    case Builtin::kErf: return erff(x);
    case Builtin::kFloor: return floorf(y);
    case Builtin::kIntegerMin: return static_cast<float>(min(i, j));
    case Builtin::kIntegerMax: return static_cast<float>(max(i, j));
    case Builtin::kIntegerAbs: return static_cast<float>(abs(j));
    case Builtin::kOverloads: return exp(x) * abs(y) * max(x, y);
    case Builtin::kFastExp: return __expf(x);
    default: return 0;
  }
  // clang-format on
}

template <Element kFrom, Element kTo>
PW_INLINE u32 widen(u32 word, u32 half) {
  return half == 0 ? widen_pair<kFrom, kTo, 0>(word) : widen_pair<kFrom, kTo, 1>(word);
}

template <Element kType>
PW_INLINE u32 compute_fp8(const Args& args, u32 a, u32 b) {
  switch (args.which) {
    case Case::kWidenToF16:
      return widen<kType, Element::kF16>(a, b);
    case Case::kWidenToBF16:
      return widen<kType, Element::kBF16>(a, b);
    case Case::kRoundToFp8:
      return round_to_fp8<kType>(ptx::float_from_bits(a)) |
             (round_to_fp8<kType>(ptx::float_from_bits(b)) << 8);
#if PW_FEATURE_ARCH >= 89
    case Case::kPackFp8:
      return ptx::pack_fp8<kType>(ptx::float_from_bits(a), ptx::float_from_bits(b));
    case Case::kF16PairFromE4M3:
      return ptx::f16_pair_from_e4m3<0>(a);
#endif
    default:
      return 0;
  }
}

/// Element `index` of the eight bytes (a, b).
template <Element kType>
PW_INLINE u32 read_element(u32 a, u32 b, u32 index) {
  float values[8 / element_bytes(kType)];
  to_floats<kType>({{a, b}}, values);
  return ptx::bits_of(values[index]);
}

/// Word `index` of the eight bytes that hold x, x + step, x + 2 * step and so on.
template <Element kType>
PW_INLINE u32 write_elements(float x, float step, u32 index) {
  float values[8 / element_bytes(kType)];
  for (int i = 0; i < 8 / element_bytes(kType); ++i) values[i] = x + (static_cast<float>(i) * step);
  return from_floats<kType>(values).at[index];
}

template <Element kType>
PW_INLINE u32 compute_in(const Args& args, u32 a, u32 b, u32 c) {
  const float x = ptx::float_from_bits(a);
  const float y = ptx::float_from_bits(b);
  if (args.which == Case::kToFloats) return read_element<kType>(a, b, c);
  if (args.which == Case::kFromFloats) return write_elements<kType>(x, y, c);
  if constexpr (kType == Element::kF32) {
    return 0;
  } else if (args.which == Case::kRoundPair) {
    return round_pair<kType>(x, y);
  } else if constexpr (is_fp8(kType)) {
    return compute_fp8<kType>(args, a, b);
  } else {
    if (args.which == Case::kFmaPairs) return ptx::fma_pairs<kType>(a, b, c);
    if (args.which == Case::kSubtractPairs) return ptx::subtract_pairs<kType>(a, b);
    return args.which == Case::kMultiplyPairs ? ptx::multiply_pairs<kType>(a, b) : 0;
  }
}

PW_INLINE u32 compute(const Args& args, u32 a, u32 b, u32 c) {
  const float x = ptx::float_from_bits(a);
  // clang-format off
  switch (args.which) {
    case Case::kAndOr: return ptx::and_or(a, b, c);
    case Case::kBlendBits: return ptx::blend_bits(a, b, c);
    case Case::kRelu: return ptx::bits_of(ptx::relu(x));
    case Case::kMultiplySaturated: return ptx::bits_of(ptx::multiply_saturated(x, 0x1p126F));
    case Case::kExp2: return ptx::bits_of(ptx::exp2(x));
    case Case::kLog2: return ptx::bits_of(ptx::log2(x));
    case Case::kReciprocal: return ptx::bits_of(ptx::reciprocal(x));
    case Case::kTanh: return ptx::bits_of(ptx::tanh(x));
    case Case::kSin: return ptx::bits_of(ptx::sin(x));
    case Case::kCos: return ptx::bits_of(ptx::cos(x));
    case Case::kBuiltin:
      return ptx::bits_of(call_builtin(static_cast<Builtin>(c), x, ptx::float_from_bits(b)));
    case Case::kFloatFromF16:
      return ptx::bits_of(b == 0 ? ptx::float_from_f16<0>(a) : ptx::float_from_f16<1>(a));
    case Case::kPermuteBytes: return ptx::permute_bytes(a, b, c);
    default: break;
  }
  switch (args.type) {
    case Element::kF16: return compute_in<Element::kF16>(args, a, b, c);
    case Element::kBF16: return compute_in<Element::kBF16>(args, a, b, c);
    case Element::kE4M3: return compute_in<Element::kE4M3>(args, a, b, c);
    case Element::kE5M2: return compute_in<Element::kE5M2>(args, a, b, c);
    default: return compute_in<Element::kF32>(args, a, b, c);
  }
  // clang-format on
}

PW_KERNEL(number_cases, kThreads, 1, Args) {
  ptx::wait_for_previous_kernel();
  for (int word = ptx::thread_index(); word < args.out_words; word += kThreads) {
    const u32* in = args.in + (3 * word);
    ptx::store_global(args.out + word, compute(args, ptx::load_global(in), ptx::load_global(in + 1),
                                               ptx::load_global(in + 2)));
  }
}

}  // namespace pagewarp::test
