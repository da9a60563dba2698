#include "topk/cpu.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/host_memory.h"
#include "core/threads.h"
#include "device/order_key.h"

namespace pagewarp::topk {
namespace {

constexpr int kTaskScores = 1 << 16;

template <Element kType>
using Bits = std::conditional_t<kType == Element::kF32, u32, u16>;

/// The picks are the keys above `key`, and `take` of the `count` that equal it.
struct Cut {
  u32 key;
  int take;
  int count;
};

/// Settles the key a byte at a time, for `take` from 1 to `length`.
template <Element kType>
Cut find_cut(const Bits<kType>* scores, int length, int take) {
  Cut cut{0, take, length};
  for (int shift = 8 * (element_bytes(kType) - 1); shift >= 0; shift -= 8) {
    std::array<int, 256> bins{};
    for (int i = 0; i < length; ++i) {
      const u32 bin = (OrderKey<kType>::of(scores[i]) ^ cut.key) >> shift;
      if (bin < bins.size()) ++bins[bin];
    }
    u32 bin = bins.size() - 1;
    for (; bins[bin] < cut.take; --bin) cut.take -= bins[bin];
    cut.key |= bin << shift;
    cut.count = bins[bin];
  }
  return cut;
}

i64 index_of(const Problem& problem, RowTransform transform, int pick) {
  if (!problem.has_table) return i64{pick} + transform.shift;
  const i64 slot = problem.slot_of(pick, problem.page_of(transform, pick, kLoad));
  if (slot < 0) report(problem.status, attn::kBadPageId);
  return slot;
}

template <class T>
void write(const Problem& problem, int row, int at, int pick, i64 index, T value) {
  if (problem.wide_indices) {
    problem.indices.row<i64>(row)[at] = index;
  } else {
    problem.indices.row<int>(row)[at] = static_cast<int>(index);
  }
  if (problem.raw_indices.data != nullptr) problem.raw_indices.row<int>(row)[at] = pick;
  if (problem.values.data != nullptr) problem.values.row<T>(row)[at] = value;
}

template <Element kType>
void select_row(const Problem& problem, int row) {
  using Key = OrderKey<kType>;
  const RowSpan span = problem.span_of(row, kLoad);
  if (span.was_cut) report(problem.status, attn::kBadKvLength);
  int written = 0;
  if (span.length > 0) {
    const auto* scores = problem.scores.row<const Bits<kType>>(row) + span.column;
    const RowTransform transform = problem.transform_of(row, kLoad);
    const Cut cut = span.length > problem.k ? find_cut<kType>(scores, span.length, problem.k)
                                            : Cut{kNoKey, 0, 0};
    int tie = problem.higher_ties ? cut.take - cut.count : 0;  // Picked from 0 to `take` - 1.
    for (int i = 0; i < span.length && written < problem.k; ++i) {
      const u32 key = Key::of(scores[i]);
      if (key < cut.key) continue;
      if (key == cut.key && static_cast<u32>(tie++) >= static_cast<u32>(cut.take)) continue;
      const int pick = span.first_pick + i;
      write(problem, row, written++, pick, index_of(problem, transform, pick), scores[i]);
    }
  }
  for (; written < problem.k; ++written) {
    write(problem, row, written, -1, -1, static_cast<Bits<kType>>(Key::bits(Key::kLowest)));
  }
}

template <Element kType>
void select_rows(const Problem& problem) {
  const int task_rows = ceil_div(kTaskScores, std::max(problem.columns, problem.k));
  parallel_runs(problem.rows, task_rows, [&](int first, int end) {
    for (int row = first; row < end; ++row) select_row<kType>(problem, row);
  });
}

}  // namespace

void run_on_cpu(Element type, const Problem& problem) {
  if (type == Element::kF32) {
    select_rows<Element::kF32>(problem);
  } else if (type == Element::kF16) {
    select_rows<Element::kF16>(problem);
  } else {
    select_rows<Element::kBF16>(problem);
  }
}

}  // namespace pagewarp::topk
