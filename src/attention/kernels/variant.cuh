// What a user's variant is built on. The program derives `Variant` from `VariantBase`, with one
// member for each parameter, and the user's functions hide the defaults.
#pragma once

#include "attention/kernels/problem.h"
#include "device/convert.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/types.h"

namespace pagewarp::attn {

struct Place {
  int request;
  int query;
  int key;
  int position;
  int query_head;
  int kv_head;
  int query_len;
  int kv_len;
};

template <class T>
struct VariantTensor {
  VariantWords words;

  PW_INLINE T operator[](i64 index) const {
    if (index < 0 || index >= words.count) return T{};
    return ptx::load_global(reinterpret_cast<const T*>(words.first) + index);
  }
};

/// A tensor of a 16-bit type, whose elements read as floats.
template <Element kType>
struct VariantHalfTensor {
  VariantTensor<u16> bits;

  PW_INLINE float operator[](i64 index) const {
    float values[2];
    unpack_pair<kType>(bits[index], values);
    return values[0];
  }
};

struct VariantBase {
  static constexpr bool kSoftmax = true;

  const VariantWords* pagewarp_arguments;

  static PW_INLINE float score(float score, Place /*at*/) { return score; }
  static PW_INLINE bool keep(Place /*at*/) { return true; }
  static PW_INLINE void total(float& /*max*/, float& /*sum*/, Place /*at*/) {}
  static PW_INLINE float output(float value, int /*column*/, float /*lse*/, Place /*at*/) {
    return value;
  }
};

}  // namespace pagewarp::attn
