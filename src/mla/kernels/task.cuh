// A block's tasks, and where their keys and results are.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/work.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/softmax.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "mla/kernels/problem.h"
#include "mla/kernels/work.h"

namespace pagewarp::mla {

PW_INLINE void report(const RunArgs& args, u32 faults) {
  if (args.faults != nullptr) ptx::atomic_or_global(args.faults, faults);
}

/// The boundaries of a team's work.
struct Stretch {
  Boundary begin;
  Boundary end;
  int dealt_groups;

  /// It is empty if the workspace holds no schedule of this plan.
  static PW_INLINE Stretch of(const RunArgs& args, int team) {
    if constexpr (kConfig.sparse) {
      return {args.uniform.boundary(team), args.uniform.boundary(team + 1),
              args.uniform.dealt_groups};
    }
    const Listed& listed = args.listed;
    const u32 tag = ptx::load_global(&listed.header->schedule_tag);
    const Stretch stretch{ptx::load_global(listed.boundaries + team),
                          ptx::load_global(listed.boundaries + team + 1),
                          ptx::load_global(&listed.boundaries->group)};
    if (tag == listed.plan_tag) return stretch;
    if (lane_index() == 0) {
      ptx::store_global(&listed.header->status,
                        attn::PlanStatus{listed.plan_tag, attn::kNotScheduled});
    }
    return {};
  }

  // The team's groups, in rising order.
  [[nodiscard]] PW_INLINE int first_group(int team) const { return dealt_or_begin(team); }
  [[nodiscard]] PW_INLINE int group_after(int group, int teams) const {
    return group < dealt_groups ? dealt_or_begin(group + teams) : group + 1;
  }

  /// One past the last group of which the team has a piece.
  [[nodiscard]] PW_INLINE int end_group() const { return end.group + (end.step > 0 ? 1 : 0); }

 private:
  [[nodiscard]] PW_INLINE int dealt_or_begin(int group) const {
    return group < dealt_groups ? group : begin.group;
  }
};

/// A group, with no queries if they reach outside this run's tensors.
PW_INLINE Group load_group(const RunArgs& args, int index) {
  const Problem& problem = args.problem;
  if constexpr (kConfig.sparse) {
    const Slots& slots = problem.slots;
    const int token = args.uniform.groups_per_token.quotient(index);
    const int part = index - (token * args.uniform.groups_per_token.value);
    const int count = slots.counts == nullptr
                          ? slots.width
                          : clamp(ptx::load_global(slots.counts + token), 0, slots.width);
    return {.request = {.pages = slots.entries + (token * slots.stride),
                        .kv_len = count,
                        .query_start = token,
                        .query_len = 1},
            .first_row = part * args.team_size.value * kConfig.tile_rows};
  }
  Group group = ptx::load_global(args.listed.groups + index);
  if (group.request.query_len > problem.query_tokens - group.request.query_start) {
    report(args, attn::kBadQueryRange);  // By every lane, as each may have a group of its own.
    group.request.query_len = 0;
  }
  return group;
}

struct RowPlace {
  int token;
  int head;
};

/// One block's tile of one piece of a group.
struct alignas(16) Task {
  const int* pages;  ///< Or slots, in sparse MLA.
  int kv_len;        ///< Keys from here on are hidden from all rows, and may hold anything.
  int rows;          ///< Of the tile that exist. If it is 0, so is `kv_len`.

  int first_token;  ///< The place of row 0, in `q`.
  int first_head;
  int first_limit;  ///< Row 0 sees the keys before this, and each later token one more.
  int partial_row;  ///< Of row 0 in the partial results, or -1 if the group is not split.

  int first_step;
  int end_step;     ///< There is always a step, though it may have no keys.
  int reads_alone;  ///< Whether no other group has these keys, so that L2 need not keep them.
  int group;

  /// This block's task in group number `index`, which is within its team's stretch.
  static PW_INLINE Task of(const RunArgs& args, const Stretch& stretch, int index) {
    const Problem& problem = args.problem;
    const int team = args.team_size.quotient(ptx::block_index());
    const int row_in_group =
        (ptx::block_index() - (team * args.team_size.value)) * kConfig.tile_rows;
    const Group group = load_group(args, index);
    const attn::Request& request = group.request;
    const int first_row = group.first_row + row_in_group;
    const int token = problem.heads.quotient(first_row);

    Task task{};
    task.pages = request.pages;
    task.group = index;
    task.reads_alone = static_cast<int>(request.query_len * problem.heads.value <=
                                        args.team_size.value * kConfig.tile_rows);
    task.rows = clamp((request.query_len * problem.heads.value) - first_row, 0, kConfig.tile_rows);
    task.first_token = request.query_start + token;
    task.first_head = first_row - (token * problem.heads.value);
    task.first_limit = request.kv_len - (problem.causal ? request.query_len - 1 - token : 0);
    const int later_tokens = problem.heads.quotient(task.first_head + greater(task.rows, 1) - 1);
    task.kv_len = task.rows == 0 ? 0 : clamp(task.first_limit + later_tokens, 0, request.kv_len);

    const bool cut = index == stretch.end.group;
    const int steps = ceil_div(task.kv_len, kStepKeys);
    task.first_step = index == stretch.begin.group ? stretch.begin.step : 0;
    task.end_step = greater(cut ? lesser(stretch.end.step, steps) : steps, task.first_step + 1);
    const int slot = slot_of_piece(team, task.first_step);
    task.partial_row = cut || task.first_step > 0
                           ? (slot * args.team_size.value * kConfig.tile_rows) + row_in_group
                           : -1;
    return task;
  }

  [[nodiscard]] PW_INLINE RowPlace place_of(const Problem& problem, int row) const {
    const int tokens = problem.heads.quotient(first_head + row);
    return {first_token + tokens, first_head + row - (tokens * problem.heads.value)};
  }

  /// Where the row's output or partial result goes.
  [[nodiscard]] PW_INLINE u8* result_of(const RunArgs& args, int row) const {
    if (partial_row >= 0) return args.partials.row(partial_row + row);
    const RowPlace place = place_of(args.problem, row);
    return args.problem.out.row(place.token, place.head);
  }

  /// The row sees the keys before this.
  [[nodiscard]] PW_INLINE int limit_of(const Problem& problem, int row) const {
    return lesser(first_limit + problem.heads.quotient(first_head + row), kv_len);
  }
};

/// A key's row of the cache. One that does not exist is read as zeros; in sparse MLA it is hidden.
struct KeyPlace {
  int page;
  int slot;
  bool exists;
};

/// The entry of `pages` for a key before the task's `kv_len`.
PW_INLINE int load_entry(const Cache& cache, const int* pages, int key) {
  return ptx::load_global(pages + (kConfig.sparse ? key : cache.page_size.quotient(key)));
}

PW_INLINE bool is_in_cache(const RunArgs& args, int entry) {
  const int limit = kConfig.sparse ? args.problem.slots.limit : args.problem.cache.pages;
  return static_cast<u32>(entry) < static_cast<u32>(limit);
}

/// A key that is not `live` has no entry.
PW_INLINE bool is_bad_entry(const RunArgs& args, bool live, int entry) {
  return live && !is_in_cache(args, entry) && !(kConfig.sparse && entry == -1);
}

PW_INLINE KeyPlace place_of_entry(const RunArgs& args, int key, int entry) {
  const Divisor& page_size = args.problem.cache.page_size;
  const int position = kConfig.sparse ? entry : key;
  const int quotient = page_size.quotient(position);
  return {kConfig.sparse ? quotient : entry, position - (quotient * page_size.value),
          is_in_cache(args, entry)};
}

/// The same, for a key that may not be `live`. It reports a bad entry.
PW_INLINE KeyPlace place_of_key(const RunArgs& args, int key, bool live, int entry) {
  if (is_bad_entry(args, live, entry)) report(args, attn::kBadPageId);
  KeyPlace place = place_of_entry(args, key, entry);
  place.exists = place.exists && live;
  return place;
}

/// The key's slot among all of a cache that has at most 2^32.
PW_INLINE u32 slot_of_key(const Cache& cache, int key, int entry) {
  if constexpr (kConfig.sparse) return entry;
  return key + ((static_cast<u32>(entry) - cache.page_size.quotient(key)) * cache.page_size.value);
}

/// What turns a dot product into a score in base 2.
PW_INLINE float score_scale(const Problem& problem) {
  return ptx::max(problem.scale * problem.q_scale.get(LoadGlobal{}) * kLog2E, attn::kLeastScale);
}

/// Adds the row's sink to its total, writes its log-sum-exp if `writes`, and returns what turns its
/// weighted sums into its output.
PW_INLINE float finish_row(const Problem& problem, RowPlace place, RowTotal total, bool writes) {
  float share = 1;
  if (problem.sinks != nullptr) {
    const float sink = ptx::load_global(problem.sinks + place.head) * kLog2E;
    const float top = ptx::max(total.reference, sink);
    if (top != minus_infinity()) {
      share = ptx::exp2(total.reference - top);
      total = {top, (total.sum * share) + ptx::exp2(sink - top)};
    }
  }
  if (writes && problem.lse.data != nullptr) {
    const float lse = total.reference + ptx::log2(total.sum);
    ptx::store_global(reinterpret_cast<float*>(problem.lse.row(place.token, place.head)),
                      problem.lse_base2 ? lse : lse * kLn2);
  }
  return total.sum == 0 ? 0
                        : share * ptx::reciprocal(total.sum) *
                              ptx::reciprocal(problem.out_scale.get(LoadGlobal{}));
}

/// The same for an existing row of a task, whose sums become a partial result if it is split.
PW_INLINE float finish_row(const RunArgs& args, const Task& task, int row, RowTotal total,
                           bool writes) {
  if (task.partial_row < 0) {
    return finish_row(args.problem, task.place_of(args.problem, row), total, writes);
  }
  if (writes) {
    ptx::store_global(args.partials.totals + task.partial_row + row,
                      Vector<float, 2>{{total.reference, total.sum}});
  }
  return total.sum == 0 ? 0 : ptx::reciprocal(total.sum);
}

}  // namespace pagewarp::mla
