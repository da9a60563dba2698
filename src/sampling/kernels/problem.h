// A checked sampling call, and the rules that the CPU and the kernels share.
//
// A draw with no top-k filter first tries up to kTries tokens of the unfiltered row, and takes the
// first that passes. Any other draw picks among the tokens that stay. Each pick inverts the
// cumulative distribution, in the order of the columns, at one number of the draw's stream.
#pragma once

#include "device/types.h"
#include "sampling/kernels/philox.h"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {

constexpr int kMaxVocabulary = 1 << 20;
constexpr int kMaxDrafts = 1024;

constexpr int kTries = 4;
constexpr int kLastPick = kTries;            ///< Its number in the stream.
constexpr int kFirstDraftTest = kTries + 1;  ///< Likewise.
/// Likewise, for the token that ends a chain. Its drafts may have been drawn from the same stream.
constexpr int kResidualPick = kFirstDraftTest + kMaxDrafts;

constexpr float kLargestFloat = 0x1.FFFFFEp127F;
constexpr float kLeastNormalFloat = 0x1p-126F;
constexpr float kLog2E = 1.44269504F;

/// A residual is what a target's probabilities have over a draft's.
enum class Source : int { kLogits, kProbabilities, kResidual };

struct Config {
  Element type;
  Source source;

  friend constexpr bool operator==(const Config& a, const Config& b) {
    return a.type == b.type && a.source == b.source;
  }
};

/// Where the elements of one or two axes lie. Those of scores are whole rows.
struct Strided {
  u8* data;  ///< Null if the tensor was not given.
  i64 stride_bytes;
  i64 inner_stride_bytes;
  bool wide;  ///< Whether integers have 64 bits.

  [[nodiscard]] constexpr bool given() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] constexpr T* at(int i, int j = 0) const {
    return reinterpret_cast<T*>(data + (i * stride_bytes) + (j * inner_stride_bytes));
  }

  template <class Memory>
  [[nodiscard]] constexpr i64 integer(Memory memory, int i, int j = 0) const {
    return wide ? memory.load(at<i64>(i, j)) : memory.load(at<int>(i, j));
  }

  template <class Memory>
  constexpr void set_integer(Memory memory, i64 value, int i, int j = 0) const {
    wide ? memory.store(at<i64>(i, j), value)
         : memory.store(at<int>(i, j), static_cast<int>(value));
  }

  template <class Memory>
  constexpr void add(Memory memory, int amount, int i) const {
    if (!given()) return;
    set_integer(memory, static_cast<i64>(static_cast<u64>(integer(memory, i)) + amount), i);
  }
};

template <class T>
struct Setting {
  Strided tensor;
  T value;

  template <class Memory>
  [[nodiscard]] constexpr T of(Memory memory, int row) const {
    return tensor.given() ? memory.load(tensor.at<T>(row)) : value;
  }
};

/// What takes a difference of logits to a power of two: positive and finite for any temperature.
constexpr float scale_of(float temperature) {
  if (!(temperature > 0)) return kLog2E;
  return clamp(kLog2E / temperature, kLeastNormalFloat, kLargestFloat);
}

/// The trace of the target decides only where nothing else is left, as after rounding.
constexpr float residual_of(float target, float draft) {
  return greater(target - draft, 0.0F) + (greater(target, 0.0F) * 0x1p-60F);
}

constexpr bool accepts_draft(u64 fraction, float draft, float target) {
  return static_cast<float>(static_cast<u32>(fraction >> 40)) * 0x1p-24F * draft < target;
}

struct RowFilters {
  float scale;
  int top_k;  ///< 0 if it drops nothing.
  float top_p;
  float min_p;
  bool greedy;
  bool valid;
  bool joint;  ///< Whether `top_p` is a share of the whole row.
};

/// What the new token of a request is drawn from.
struct Refusal {
  int position;
  int has_draft;
};

/// What `filter_scores` writes for a row.
struct alignas(16) RowCut {
  float cut;  ///< The least score that stays.
  float top;
  float factor;     ///< From a weight to a probability; NaN for an invalid row.
  int only_column;  ///< Of a greedy row, else -1.
};

/// The largest score of a chunk and its mass: for logits, relative to that score.
struct alignas(8) ChunkSummary {
  float top;
  float mass;
};

constexpr int kMaxCrew = kMaxCluster;

/// Where the blocks that share a draw leave their parts of a sum.
struct alignas(16) Tally {
  Vector<float, kTries> parts[kMaxCrew];  ///< The bits of integers.
  u32 arrivals;
};

struct Problem {
  int rows;
  int draws;
  int vocabulary;
  int chunks;      ///< In a row.
  Divisor slices;  ///< Likewise.
  int crew_shift;  ///< Each draw, or each row to filter, has 2 to this power blocks.
  int cluster;     ///< How many of them are a cluster: all, or 1.
  int list_slots;  ///< Scores that each of their threads can list.
  RowMemory memory;

  Strided scores;
  Strided draw_rows;
  Setting<float> temperature;
  Setting<i64> top_k;  ///< Its tensor may have 32 bits.
  Setting<float> top_p;
  Setting<float> min_p;
  bool joint;

  Setting<i64> seed;
  Setting<i64> offset;
  bool own_seeds;        ///< Whether each draw has one.
  int advanced_offsets;  ///< How many elements of the offset tensor grow by 1.

  Strided tokens;
  Strided log_probs;
  Strided valid;

  Strided out;
  bool float32_out;
  bool logits_out;

  int drafts;
  Strided draft_probs;
  Strided draft_tokens;
  Strided emitted;
  Strided accepted;

  // The workspace. A call uses either `cuts` or `refusals`.
  RowCut* cuts;
  Refusal* refusals;
  Tally* tallies;
  ChunkSummary* summaries;

  template <class Memory>
  [[nodiscard]] constexpr RowFilters filters_of(Memory memory, int row) const {
    const float heat = temperature.of(memory, row);
    const i64 k = top_k.tensor.given() ? top_k.tensor.integer(memory, row) : top_k.value;
    const float p = top_p.of(memory, row);
    const float least = min_p.of(memory, row);
    const bool limits_count = k > 0 && k < vocabulary;
    const bool numbers = (p < 0 || p >= 0) && (least < 0 || least >= 0);
    return {.scale = scale_of(heat),
            .top_k = limits_count ? static_cast<int>(k) : 0,
            .top_p = clamp(p, 0.0F, 1.0F),
            .min_p = clamp(least, 0.0F, 1.0F),
            .greedy = heat == 0,
            .valid = numbers && heat >= 0 && heat <= kLargestFloat,
            .joint = joint || !limits_count};
  }

  [[nodiscard]] constexpr RandomStream stream_of(int draw, i64 its_seed, i64 its_offset) const {
    return {static_cast<u64>(its_seed), static_cast<u64>(its_offset),
            own_seeds ? 0 : static_cast<u32>(draw)};
  }

  template <class Memory>
  [[nodiscard]] constexpr RandomStream stream_of(Memory memory, int draw) const {
    return stream_of(draw, seed.of(memory, draw), offset.of(memory, draw));
  }

  /// -1 for a row that does not exist.
  template <class Memory>
  [[nodiscard]] constexpr int row_of(Memory memory, int draw) const {
    const i64 row = draw_rows.given() ? draw_rows.integer(memory, draw) : draw;
    return row >= 0 && row < rows ? static_cast<int>(row) : -1;
  }

  template <class Memory>
  constexpr void set_valid(Memory memory, int i, bool is_valid) const {
    if (valid.given()) memory.store(valid.at<u8>(i), static_cast<u8>(is_valid));
  }
};

}  // namespace pagewarp::sampling
