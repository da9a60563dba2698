// The options of a run that change a kernel's inner loop, so that each set has its own kernels.
#pragma once

#include "device/types.h"

namespace pagewarp::attn {

enum Feature : u32 {
  kSoftCap = 1U << 0U,
  kAlibi = 1U << 1U,
  kRope = 1U << 2U,
  kKeyScales = 1U << 3U,  ///< A scale for each token. Coarser scales cost the inner loop nothing.
  kValueScales = 1U << 4U,
  kCustomMask = 1U << 5U,
  kTreeMask = 1U << 6U,
  kItemMask = 1U << 7U,
  kBlockMask = 1U << 8U,
  kVariant = 1U << 9U,
};

constexpr u32 kAnyMask = kCustomMask | kTreeMask | kItemMask | kBlockMask;

}  // namespace pagewarp::attn
