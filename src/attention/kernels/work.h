// The schedule as it lies in the workspace, and the arguments of the kernels that make and use it.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "attention/kernels/visibility.h"
#include "device/types.h"

namespace pagewarp::attn {

/// A share of an item's keys is a range of fractions of this.
constexpr u32 kWholeShare = 1U << 31;

/// A tile of a request's rows for 2^head_shift KV heads, or one piece of it if its keys are split.
struct alignas(16) WorkItem {
  Request request;
  int request_index;
  int first_row;  ///< Row r is query head r % group of token r / group.
  int first_head;
  int head_shift;
  /// Its share of the keys that turn out to be visible, so any hint gives a right result.
  u32 share_begin;
  u32 share_end;
  int pieces;
  int piece;
  int first_slot;    ///< Piece i, or else segment i, leaves its result in slot first_slot + i.
  int merged_later;  ///< 1 if the narrow kernel merges the pieces of this wide item.
};

/// A block's items: `dealt` of them `stride` apart from its own index, then a consecutive run.
struct ItemRange {
  int count;
  int dealt;
  int stride;
  int run_begin;

  [[nodiscard]] constexpr int position(int block, int i) const {
    return i < dealt ? (i * stride) + block : run_begin + (i - dealt);
  }
};

struct BlockWork {
  ItemRange range;
  WorkItem first;  ///< A copy, which saves a round trip to memory before the first load.
};

/// The workspace starts out as garbage. `faults` counts only once `plan_tag` is the plan's.
struct alignas(8) PlanStatus {
  u32 plan_tag;
  u32 faults;
};

/// The first bytes of the workspace, which the schedule of any other plan would overwrite.
struct WorkspaceHeader {
  PlanStatus status;
  u32 schedule_tag;  ///< The tag of the plan that made the lists.
};

/// A slot has an arrival counter for each group of 16 rows.
constexpr int kCountersPerSlot = 16;

/// The narrow kernel merges more pieces than this in two levels.
constexpr int kMostInOneLevel = 32;

/// Where the narrow kernel finds the wide one's pieces.
struct WideResults {
  const BlockWork* work;
  const float* partials;
  int blocks;
  int slot_floats;
  int tile_rows;
};

/// The part of the workspace through which the schedule reaches one kernel.
struct WorkLists {
  BlockWork* blocks;
  WorkItem* items;
  u32* counters;  ///< Zero between runs.
  float* partials;
  int slot_floats;
  int first_block_slot;  ///< Of those in which a block merges the segments of an item of its own.
  WideResults wide;
};

/// Kernels walk keys in steps, each anchored at a multiple of its size.
struct StepRange {
  int first;
  int count;

  static constexpr StepRange covering(KeyRange keys, int step_keys) {
    if (keys.end <= keys.begin) return {0, 0};
    // Unsigned, a division by a power of two is a shift, even if the power is not a constant.
    const auto step_of = [&](int key) {
      return static_cast<int>(static_cast<u32>(key) / static_cast<u32>(step_keys));
    };
    return {step_of(keys.begin), step_of(keys.end - 1) + 1 - step_of(keys.begin)};
  }
};

/// Dot products are scaled by at least this.
constexpr float kLeastScale = 1e-30F;

struct RunArgs {
  WorkLists lists;
  WorkspaceHeader* header;
  u32 plan_tag;
  Divisor page_size;  ///< kMaxKvLen if KV is not paged.
  bool follows_wide;  ///< This is the narrow kernel, and its run has a wide one.
  /// Whether there are sinks, or scales in tensors. If not, the next three say all about scales.
  bool has_row_tensors;
  float dot_scale;
  float value_scale;
  float out_factor;
  Problem problem;
};

struct HopperArgs {
  TensorMap k_map;  ///< Axes: dim, slot, head, page.
  TensorMap v_map;
  int box_keys;  ///< Keys in a box of these maps; 0 if there are none, and cp.async loads all.
  RunArgs run;
};

constexpr int kScheduleThreads = 512;
constexpr int kScheduleSharedBytes = 95 * 1024;

/// The schedule gives each block of a kernel one of its own threads.
constexpr int kMaxBlocks = kScheduleThreads;

/// How one kernel's work is counted. A cost of kStepCost is the time of one step.
struct CostModel {
  static constexpr int kStepCost = 8;

  int item;                      ///< Of starting and finishing an item.
  int split;                     ///< What a block loses if items are split at all.
  int merge;                     ///< Of merging one more piece.
  int most_merged = kMaxBlocks;  ///< More pieces than this take no longer to merge.
  /// An apportioned wide item of this many pieces is left to the narrow kernel to merge.
  int least_merged_later = kMaxBlocks + 1;
  int least_piece;        ///< In steps.
  int spare_percent = 0;  ///< Of the blocks, how many can idle at no cost, as memory is the limit.
  int step_time;          ///< SM time of a step, in a unit that the two kernels share.
};

/// What the schedule keeps of an item.
struct alignas(8) ListedItem {
  int request;
  int steps;
};

/// What the schedule knows about one kernel.
struct KernelPlan {
  WorkLists lists;
  // The schedule's scratch. Its blocks share it, so an entry is only ever given one value.
  Request* requests;
  Vector<int, 2>* first_items;  ///< For each request: among the early items, and the late ones.
  ListedItem* listed_items;
  i64* line;  ///< For each item and one more: the cost of all before it.

  int blocks;  ///< 0 if the plan never launches this kernel.
  int blocks_per_sm;
  int slots;          ///< For items that are split. With segments, two for each block follow them.
  int segment_steps;  ///< 0 if there are no segments.
  Divisor tile_rows;
  Divisor tile_keys;
  int step_shift;  ///< A step has 2^step_shift tiles of keys, which an item's heads share out.
  int max_head_shift;
  int max_request_rows;  ///< Of the requests that go to this kernel, if it is the narrow one.
  CostModel cost;
};

struct ScheduleArgs {
  BatchIndex batch;
  Visibility hint;
  KernelPlan wide;
  KernelPlan narrow;
  WorkspaceHeader* header;
  u32 plan_tag;
  Divisor group;
  int kv_heads;
  int shared_sms;  ///< SMs to divide between the kernels; 0 if one runs after the other.
};

}  // namespace pagewarp::attn
