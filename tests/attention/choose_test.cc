// Kernel choice is a pure function, so every GPU's choices can be checked without one.
#include "attention/choose.h"

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "attention/specs.h"
#include "core/checks.h"
#include "support/scoped_variable.h"
#include "support/thrown.h"

namespace pagewarp::attn {
namespace {

using test::ScopedVariable;
using test::thrown;

std::vector<AttentionSpec> every_type_mix(int head_dim, int value_dim) {
  using enum DType;
  AttentionSpec spec = kMixedSpec;
  spec.head_dim = head_dim;
  spec.value_dim = value_dim;
  std::vector<AttentionSpec> specs;
  for (const DType q : {kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2}) {
    for (const DType kv : {kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2}) {
      if (q != kv && dtype_bytes(q) == 2 && dtype_bytes(kv) == 2) continue;
      spec.dtype = q;
      spec.kv_dtype = kv;
      specs.push_back(spec);
    }
  }
  return specs;
}

std::vector<u32> subsets_of(u32 features) {
  std::vector<u32> subsets;
  for (u32 subset = 0; subset <= features; ++subset) {
    if ((subset & ~features) == 0) subsets.push_back(subset);
  }
  return subsets;
}

/// What is wrong with a kernel, or null. `plain` is the choice without features.
const char* flaw_of(const KernelChoice& kernel, const KernelChoice& plain, u32 features,
                    const DeviceLimits& gpu) {
  const KernelConfig& config = kernel.config;
  if (config.features != features) return "has other features than were asked for";
  if (config.shared_bytes() > gpu.shared_bytes_per_block ||
      (config.shared_bytes() + 1024) * config.blocks_per_sm > gpu.shared_bytes_per_sm) {
    return "does not fit in shared memory";
  }
  if (config.math_warps < 1 || config.threads() > 1024) return "has an impossible block size";
  if (kernel.blocks < 1 || kernel.blocks > kMaxBlocks) return "has an impossible grid";
  if (config.tile_rows() > 16 * kCountersPerSlot) return "has more rows than a slot has counters";
  if (1 << kernel.max_head_shift > config.math_warps) return "has more heads than warps";
  const auto for_schedule = [](const KernelChoice& of) {
    return std::tuple(of.config.tile_rows(), of.config.math_warps, of.blocks, of.max_head_shift);
  };
  return for_schedule(kernel) == for_schedule(plain) ? nullptr : "needs a schedule of its own";
}

testing::AssertionResult sound(const DeviceLimits& gpu, int head_dim, int value_dim,
                               const std::vector<u32>& feature_sets) {
  const Tuning tuning;
  for (const AttentionSpec& spec : every_type_mix(head_dim, value_dim)) {
    const Choice plain = choose_kernels(spec, gpu, 0, tuning);
    for (const u32 features : feature_sets) {
      const Choice choice = choose_kernels(spec, gpu, features, tuning);
      for (const auto kind : {&Choice::wide, &Choice::narrow}) {
        const auto& kernel = choice.*kind;
        const auto& plain_kernel = plain.*kind;
        const char* flaw =
            kernel && plain_kernel ? flaw_of(*kernel, *plain_kernel, features, gpu) : "is missing";
        if (flaw == nullptr) continue;
        return testing::AssertionFailure()
               << "the " << (kind == &Choice::wide ? "wide" : "narrow") << " kernel " << flaw
               << ": sm_" << gpu.arch << (gpu.hopper_kernels ? "" : " portable") << " with "
               << gpu.shared_bytes_per_sm << " bytes, " << dtype_name(spec.dtype) << " over "
               << dtype_name(spec.kv_dtype.value_or(spec.dtype)) << ", head sizes " << head_dim
               << "/" << value_dim << ", features " << features;
      }
    }
  }
  return testing::AssertionSuccess();
}

/// One GPU for each kernel set and size of shared memory.
std::vector<DeviceLimits> distinct_gpus() {
  std::set<std::tuple<bool, int>> seen;
  std::vector<DeviceLimits> gpus;
  for (const DeviceLimits& gpu : every_gpu()) {
    if (seen.emplace(gpu.hopper_kernels, gpu.shared_bytes_per_sm).second) gpus.push_back(gpu);
  }
  return gpus;
}

// The others change no buffer's size, and ALiBi stands for those that take registers.
constexpr u32 kSizingFeatures = kRope | kKeyScales | kValueScales | kAlibi;

TEST(Choice, IsSoundOnEveryGpu) {
  for (const DeviceLimits& gpu : every_gpu()) {
    for (int dim = 32; dim <= 256; dim += 32) {
      ASSERT_TRUE(sound(gpu, dim, dim, subsets_of(kSizingFeatures)));
    }
  }
}

TEST(Choice, IsSoundForEveryPairOfHeadSizes) {
  const std::vector<u32> feature_sets = subsets_of(kSizingFeatures);
  for (const DeviceLimits& gpu : distinct_gpus()) {
    for (int head_dim = 32; head_dim <= 256; head_dim += 8) {
      for (int value_dim = 32; value_dim <= 256; value_dim += 8) {
        ASSERT_TRUE(sound(gpu, head_dim, value_dim, feature_sets));
      }
    }
  }
}

TEST(Choice, IsSoundForEverySetOfFeatures) {
  for (const DeviceLimits& gpu : distinct_gpus()) {
    for (const int dim : {64, 128, 192, 256}) {
      ASSERT_TRUE(sound(gpu, dim, dim, subsets_of((2 * kVariant) - 1)));
    }
  }
}

TEST(Choice, LeavesOutTheKernelThatNoRequestNeeds) {
  const auto kernels_for = [](int group, int max_query_len, bool batch_invariant) {
    AttentionSpec spec = kMixedSpec;
    spec.query_heads = group * spec.kv_heads;
    spec.max_query_len = max_query_len;
    spec.batch_invariant = batch_invariant;
    const Choice choice = choose_kernels(spec, limits_of_arch(90));
    return std::string(choice.wide ? "wide" : "") + (choice.narrow ? "narrow" : "");
  };
  EXPECT_EQ(kernels_for(4, 4, false), "narrow");
  EXPECT_EQ(kernels_for(4, 5, false), "widenarrow");
  EXPECT_EQ(kernels_for(17, 1, false), "wide");
  EXPECT_EQ(kernels_for(4, 1, true), "wide");
}

// A prompt's chunks and its decoding steps may go through different plans.
TEST(Choice, OfABatchInvariantPlanIgnoresItsMaxima) {
  AttentionSpec prefill = kMixedSpec;
  prefill.batch_invariant = true;
  AttentionSpec decode = prefill;
  decode.max_requests = decode.max_query_tokens = decode.max_query_len = 1;
  for (const DeviceLimits& gpu : every_gpu()) {
    const auto first = choose_kernels(prefill, gpu).wide;
    const auto second = choose_kernels(decode, gpu).wide;
    EXPECT_TRUE(first && second && first->config == second->config) << "sm_" << gpu.arch;
  }
}

Choice tuned(const std::string& entries) {
  const ScopedVariable variable("PAGEWARP_TUNE", entries);
  return choose_kernels(kMixedSpec, limits_of_arch(90));
}

TEST(Tune, ChangesOnlyTheFieldsThatItNames) {
  const Choice plain = tuned("");
  const Choice choice = tuned("wide.tile_keys=48,narrow.item_cost=77");
  KernelConfig wide = plain.wide.value_or(KernelChoice{}).config;
  wide.tile_keys = 48;
  EXPECT_TRUE(choice.wide && choice.wide->config == wide);
  EXPECT_TRUE(choice.narrow && plain.narrow && choice.narrow->config == plain.narrow->config &&
              choice.narrow->cost.item == 77);
}

TEST(Tune, RefusesMalformedEntries) {
  for (const std::string entry : {"wide.tile_keys", "wide.tile_keys=", "wide.tile_keys=many", "64",
                                  "wide.tile_keys=6.4", "wide.tile_keys=99999999999", ""}) {
    EXPECT_EQ(thrown<ValueError>([&] { tuned(entry + ",narrow.item_cost=1"); }),
              "PAGEWARP_TUNE has '" + entry + "'; each entry must be kernel.field=number");
  }
}

TEST(Tune, RefusesUnknownNames) {
  for (const std::string name :
       {"wide.tile_key", "broad.tile_keys", "tile_keys", "wide.head_dim", "narrow.kind"}) {
    EXPECT_EQ(thrown<ValueError>([&] { tuned(name + "=64"); }),
              "PAGEWARP_TUNE has '" + name + "', which is no kernel's field");
  }
}

}  // namespace
}  // namespace pagewarp::attn
