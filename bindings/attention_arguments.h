// The arguments that attention and cascades read alike.
#pragma once

#include <algorithm>
#include <string>

#include "arguments.h"
#include "attention/feature_names.h"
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
  u32 features = 0;
  while (!in.at_end()) {
    const std::string name = in.text("a feature");
    const auto* found = std::ranges::find(attn::kFeatureNames, name, &attn::FeatureName::name);
    if (found == attn::kFeatureNames.end()) in.check().fail("'" + name + "' is not a feature");
    features |= found->feature;
  }
  return features;
}

}  // namespace pagewarp::bindings
