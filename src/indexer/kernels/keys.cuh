// A warp's 32 keys in its registers, as the A operands of two tiles of 16 rows.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/integer_fp4.cuh"
#include "indexer/kernels/queries.cuh"
#include "indexer/kernels/widen_fp4.cuh"

namespace pagewarp::indexer {

/// Of the 32 keys, the one whose logit this lane ends with.
PW_INLINE int own_key() { return (8 * lane_in_quad()) + quad_index(); }

template <Numbers kNumbers>
using KeyOperand = u32[Queries<kNumbers>::kDepthSteps][4];

struct Fp8Keys {
  KeyOperand<Numbers::kFloats> tiles[2];
  float scale;  ///< Of `own_key`.

  [[nodiscard]] PW_INLINE const KeyOperand<Numbers::kFloats>& tile(int index) const {
    return tiles[index];
  }
};

/// MXFP4 keys in shared memory, as they are stored. Lane t of a quad takes scale block t of the
/// quad's four keys, which are 8 apart.
struct PackedKeys {
  ptx::SharedAddress first_block;  ///< Of this lane.
  ptx::SharedAddress first_exponent;
  ptx::SharedAddress own_word;  ///< The four scales of `own_key`.

  [[nodiscard]] PW_INLINE Vector<u32, 4> codes(int i) const {
    return ptx::load_shared<Vector<u32, 4>>(first_block + (8 * i * data_bytes(true)));
  }

  [[nodiscard]] PW_INLINE u32 exponent(int i) const {
    return ptx::load_shared<u8>(first_exponent + (8 * i * kScaleBytes));
  }

  [[nodiscard]] PW_INLINE BlockScales own_scales() const {
    return BlockScales(ptx::load_shared<u32>(own_word));
  }
};

/// The whole warp calls each member.
template <Numbers kNumbers>
class Fp4Keys {
 public:
  float scale = 1;  ///< Of `own_key`.

  explicit PW_INLINE Fp4Keys(PackedKeys packed) : packed_(packed) {
    if constexpr (kNumbers == Numbers::kIntegers) {
      const BlockScales scales = packed.own_scales();
      scale = scales.least(kLogitExponent);
      ptx::store_shared(packed.own_word, scales.shifts());  // They become the exponents.
      ptx::sync_warp();
    }
    if constexpr (!kConfig.widens_by_tile()) {
      widen(0);
      widen(1);
    }
  }

  /// If it is widened here, the steps that the caller leaves unused cost nothing.
  PW_INLINE const KeyOperand<kNumbers>& tile(int index) {
    if constexpr (kConfig.widens_by_tile()) widen(index);
    return tiles_[index];
  }

 private:
  static constexpr int kWords = 2 * Queries<kNumbers>::kDepthSteps;

  PW_INLINE void widen(int index) {
    const int first = 2 * index;
    const Vector<u32, 4> codes[2] = {packed_.codes(first), packed_.codes(first + 1)};
    const u32 exponents[2] = {packed_.exponent(first), packed_.exponent(first + 1)};
    u32 words[2][kWords];
    if constexpr (kNumbers == Numbers::kIntegers) {
      widen_to_int8(codes[0], exponents[0], words[0]);
      widen_to_int8(codes[1], exponents[1], words[1]);
    } else {
      widen_fp4(codes, exponents, words);
    }
    PW_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) tiles_[index][i / 4][i % 4] = words[i % 2][i / 2];
  }

  PackedKeys packed_;
  KeyOperand<kNumbers> tiles_[2];
};

}  // namespace pagewarp::indexer
