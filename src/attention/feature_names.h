// What traces and `pagewarp precompile` call the features. A variant is given apart.
#pragma once

#include <array>
#include <string_view>

#include "attention/kernels/features.h"

namespace pagewarp::attn {

struct FeatureName {
  Feature feature;
  std::string_view name;
};

inline constexpr std::array<FeatureName, 9> kFeatureNames{{{kSoftCap, "soft_cap"},
                                                           {kAlibi, "alibi"},
                                                           {kRope, "rope"},
                                                           {kKeyScales, "key_scales"},
                                                           {kValueScales, "value_scales"},
                                                           {kCustomMask, "custom_mask"},
                                                           {kTreeMask, "tree_mask"},
                                                           {kItemMask, "item_mask"},
                                                           {kBlockMask, "block_mask"}}};

}  // namespace pagewarp::attn
