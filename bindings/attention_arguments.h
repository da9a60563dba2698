// The arguments that attention and cascades read alike.
#pragma once

#include <map>
#include <string>

#include "arguments.h"
#include "attention/kernels/features.h"
#include "pagewarp/attention.h"

namespace pagewarp::bindings {

inline KvIndex read_page_lists(Arguments& in) {
  return PageLists{in.tensor("kv.indptr"), in.tensor("kv.pages"), in.tensor("kv.last_page_len")};
}

inline KvIndex read_block_table(Arguments& in) {
  return BlockTable{in.tensor("kv.pages"), in.tensor("kv.kv_lens")};
}

inline KvIndex read_ragged(Arguments& in) { return RaggedKv{in.tensor("kv.indptr")}; }

inline AttentionTensors read_tensors(Arguments& in) {
  return {.q = in.tensor("q"),
          .k = in.tensor("k"),
          .v = in.tensor("v"),
          .out = in.tensor("out"),
          .lse = in.optional_tensor("lse")};
}

/// Takes all the remaining arguments.
inline u32 read_features(Arguments& in) {
  static const std::map<std::string, attn::Feature> kFeatures = {
      {"soft_cap", attn::kSoftCap},
      {"alibi", attn::kAlibi},
      {"rope", attn::kRope},
      {"key_scales", attn::kKeyScales},
      {"value_scales", attn::kValueScales},
      {"custom_mask", attn::kCustomMask},
      {"tree_mask", attn::kTreeMask},
      {"item_mask", attn::kItemMask},
      {"block_mask", attn::kBlockMask}};
  u32 features = 0;
  while (!in.at_end()) {
    const std::string name = in.text("a feature");
    const auto found = kFeatures.find(name);
    if (found == kFeatures.end()) in.check().fail("'" + name + "' is not a feature");
    features |= found->second;
  }
  return features;
}

}  // namespace pagewarp::bindings
