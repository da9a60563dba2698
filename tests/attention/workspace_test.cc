// A workspace of any accepted size holds every array that the kernels are pointed to.
#include "attention/workspace.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "attention/specs.h"

namespace pagewarp::attn {
namespace {

std::vector<AttentionSpec> specs() {
  std::vector<AttentionSpec> all;
  for (const int group : {1, 7, 32}) {
    for (const auto& [max_requests, max_query_len] : {std::pair{1, 300}, {64, 1}, {300, 300}}) {
      for (const bool batch_invariant : {false, true}) {
        AttentionSpec& spec = all.emplace_back(kMixedSpec);
        spec.query_heads = group * spec.kv_heads;
        spec.value_dim = 32 + (8 * (group % 28));
        spec.max_requests = max_requests;
        spec.max_query_tokens = 300;
        spec.max_query_len = max_query_len;
        spec.batch_invariant = batch_invariant;
      }
    }
  }
  return all;
}

/// The most items that a kernel gets from a batch of requests of one length.
i64 most_items(const AttentionSpec& spec, const Choice& choice, const KernelConfig& config) {
  i64 most = 0;
  for (int length = 1; length <= spec.max_query_len; ++length) {
    const int rows = length * (spec.query_heads / spec.kv_heads);
    const bool narrow = choice.narrow && rows <= kNarrowRows;
    if (narrow != (config.kind == KernelKind::kNarrow)) continue;
    const i64 requests = std::min(spec.max_requests, spec.max_query_tokens / length);
    most = std::max(most, requests * ceil_div(rows, config.tile_rows()) * spec.kv_heads);
  }
  return most;
}

/// The bytes that arrays take, as offsets into a workspace.
class Extents {
 public:
  explicit Extents(const u8* base) : base_(base) {}

  template <class T>
  void add(const T* array, i64 count) {
    const i64 begin = reinterpret_cast<const u8*>(array) - base_;
    EXPECT_EQ(begin % 16, 0);
    extents_.emplace_back(begin, begin + (count * i64{sizeof(T)}));
  }

  void add_kernel(const AttentionSpec& spec, const KernelPlan& plan, i64 items) {
    const int request_rows = spec.max_query_len * (spec.query_heads / spec.kv_heads);
    const int slot_rows = std::min(plan.tile_rows.value, request_rows) << plan.max_head_shift;
    EXPECT_GE(plan.lists.slot_floats, slot_rows * partial_row_floats(spec.value_dim));
    add(plan.requests, spec.max_requests);
    add(plan.first_items, spec.max_requests);
    add(plan.listed_items, items);
    add(plan.line, items + 1);
    add(plan.lists.blocks, plan.blocks);
    add(plan.lists.items, items + plan.blocks);  // Each block may cut one more item in two.
    add(plan.lists.counters, i64{plan.slots} * kCountersPerSlot);
    EXPECT_EQ(plan.lists.first_block_slot, plan.slots);
    const int block_slots = spec.batch_invariant ? 2 * plan.blocks : 0;
    add(plan.lists.partials, i64{plan.slots + block_slots} * plan.lists.slot_floats);
  }

  void expect_disjoint_within(std::size_t bytes) {
    std::ranges::sort(extents_);
    i64 used = 0;
    for (const auto& [begin, end] : extents_) {
      EXPECT_GE(begin, used);
      used = end;
    }
    EXPECT_LE(used, static_cast<i64>(bytes));
  }

 private:
  const u8* base_;
  std::vector<std::pair<i64, i64>> extents_;
};

/// Returns the number of slots.
int expect_layout_fits(const AttentionSpec& spec, const Choice& choice, u8* base,
                       std::size_t bytes) {
  const ScheduleArgs args = lay_out_workspace(spec, choice, base, bytes);
  Extents extents(base);
  extents.add(args.header, 1);
  if (choice.wide)
    extents.add_kernel(spec, args.wide, most_items(spec, choice, choice.wide->config));
  if (choice.narrow) {
    extents.add_kernel(spec, args.narrow, most_items(spec, choice, choice.narrow->config));
  }
  extents.expect_disjoint_within(bytes);
  return args.wide.slots + args.narrow.slots;
}

int most_slots(const std::optional<KernelChoice>& kernel) {
  return kernel ? 2 * (kernel->blocks - 1) : 0;
}

void expect_every_size_works(const AttentionSpec& spec, const Choice& choice) {
  const auto [minimum, preferred] = workspace_size(spec, choice);
  ASSERT_LE(minimum, preferred);
  const auto memory = std::make_unique_for_overwrite<u8[]>(preferred + 1000);  // Never touched.
  const auto slots_in = [&](std::size_t bytes) {
    return expect_layout_fits(spec, choice, memory.get(), bytes);
  };

  // Bisects to each size at which slots are added, where a layout has the least room to spare.
  const int all_slots = slots_in(preferred);
  for (const int wanted : {1, all_slots / 3, all_slots / 2, all_slots - 2, all_slots}) {
    for (std::size_t low = minimum, high = preferred; low < high;) {
      const std::size_t middle = (low + high) / 2;
      slots_in(middle) < wanted ? low = middle + 1 : high = middle;
    }
  }
  EXPECT_EQ(slots_in(minimum), 0);
  EXPECT_EQ(slots_in(preferred + 1000), all_slots);
  const int for_pieces = most_slots(choice.wide) + most_slots(choice.narrow);
  if (spec.batch_invariant) {
    EXPECT_GE(all_slots, for_pieces);  // More of them, for segments, where they are small.
  } else {
    EXPECT_EQ(all_slots, for_pieces);
  }
}

TEST(Workspace, HoldsItsLayoutAtAnySizeFromTheMinimumUp) {
  DeviceLimits one_sm = limits_of_arch(90);
  one_sm.sms = 1;
  for (const DeviceLimits& gpu :
       {limits_of_arch(86), limits_of_arch(90), limits_of_arch(120), one_sm}) {
    for (const AttentionSpec& spec : specs()) {
      expect_every_size_works(spec, choose_kernels(spec, gpu));
      ASSERT_FALSE(HasFailure()) << gpu.sms << " SMs, " << spec.query_heads << " heads, "
                                 << spec.max_requests << " requests of " << spec.max_query_len;
    }
  }
}

}  // namespace
}  // namespace pagewarp::attn
