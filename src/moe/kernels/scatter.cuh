// Sorts pairs by expert and copies their tokens to their rows, in one launch.
//
// A block owns a run of tokens. It counts all the pairs of the batch by itself, and so learns where
// its own go without hearing from another block. Only counts come from atomics, so the order is
// always the same.
#pragma once

#include "device/block_scan.cuh"
#include "device/lane_reduce.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/problem.h"
#include "kv_cache/kernels/problem.h"
#include "kv_cache/kernels/quantise.h"
#include "moe/kernels/problem.h"

namespace pagewarp::moe {

constexpr bool kQuantised = kConfig.step == Step::kQuantisedScatter;
constexpr bool kCopies = kConfig.step != Step::kSort;
constexpr int kScaleLanes = gemm::kScaleBlock / kSpanColumns;

using InputSpan = StoredSpan<kConfig.type>;

/// Divides the span by the scale that it shares with its neighbours, and returns that.
PW_INLINE float scale_down(SpanFloats& values) {
  float largest = 0;
  PW_UNROLL
  for (const float value : values) largest = ptx::max(largest, kv_cache::finite_magnitude(value));
  largest = reduce_lanes<kScaleLanes>(largest, Max{});
  const float scale = kv_cache::fitting_scale(largest, kLargestFp8<Element::kE4M3>);
  divide_span(values, scale);
  return scale;
}

class ScatterBlock {
 public:
  explicit PW_INLINE ScatterBlock(const ScatterArgs& args)
      : args_(args.scatter),
        token_spans_(args.token_spans),
        first_token_(ptx::block_index() * args.block_tokens),
        tokens_(lesser(args.block_tokens, args_.tokens - first_token_)),
        first_pair_(first_token_ * args_.token_picks),
        pairs_(tokens_ * args_.token_picks) {}

  PW_INLINE void clear_counts() const {
    for (int expert = thread_; expert < args_.picks.experts; expert += kScatterThreads) {
      earlier_.set(expert, 0);
      others_.set(expert, 0);
    }
  }

  PW_INLINE void prefetch_tokens() const {
    const int token = token_spans_.quotient(thread_);
    const int column = (thread_ - (token * token_spans_.value)) * kSpanColumns;
    if (token < tokens_ && column < args_.width) ptx::prefetch_line(x_row(token) + (2 * column));
  }

  PW_INLINE void count_pairs() const {
    constexpr int kBatch = 8;
    PW_NO_UNROLL
    for (int first = thread_; first < args_.pairs(); first += kBatch * kScatterThreads) {
      i64 ids[kBatch];
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int pair = first + (i * kScatterThreads);
        ids[i] = pair < args_.pairs() ? args_.picks.id(pair, LoadGlobal{}) : kSkipped;
      }
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int own = first + (i * kScatterThreads) - first_pair_;
        const int expert = args_.picks.expert(ids[i], LoadGlobal{});
        if (expert >= 0) ptx::atomic_add_shared((own < 0 ? earlier_ : others_).address(expert), 1);
        if (own >= 0 && own < pairs_) experts_.set(own, expert);
      }
    }
  }

  /// Adds each expert's first row to its count of earlier pairs. The last block writes the tiles.
  PW_INLINE void place_experts() const {
    const bool writes_tiles = first_token_ + tokens_ == args_.tokens;
    BlockScan<kScatterThreads> scan(rows_.address(kScatterThreads));
    int rows = 0;
    int tiles[2] = {};
    PW_NO_UNROLL
    for (int first = 0; first < args_.picks.experts; first += kScatterThreads) {
      const int expert = first + thread_;
      const bool exists = expert < args_.picks.experts;
      const int count = exists ? earlier_[expert] + others_[expert] : 0;
      const auto tiles_of = [&](int product) {
        return writes_tiles ? static_cast<u64>(ceil_div(count, args_.tile_tokens[product])) : 0;
      };
      const Prefix<u64> sums =
          scan.sum(count + (tiles_of(0) << kFieldBits) + (tiles_of(1) << (2 * kFieldBits)));
      const int first_row = rows + field_of(sums.before, 0);
      if (exists) earlier_.set(expert, earlier_[expert] + first_row);
      rows += field_of(sums.total, 0);
      if (!writes_tiles) continue;
      PW_UNROLL
      for (int product = 0; product < 2; ++product) {
        write_tiles(product, tiles[product] + field_of(sums.before, 1 + product),
                    {expert, first_row, count, 0});
        tiles[product] += field_of(sums.total, 1 + product);
        if (thread_ == 0) ptx::store_global(args_.tile_counts + product, tiles[product]);
      }
    }
  }

  PW_INLINE void place_pairs() const {
    if (thread_ >= pairs_) return;
    const int expert = experts_[thread_];
    int row = kSkipped;
    if (expert >= 0) {
      row = earlier_[expert];
      for (int pair = 0; pair < thread_; ++pair) row += experts_[pair] == expert ? 1 : 0;
    } else if (expert == kBadId && args_.status != nullptr) {
      ptx::atomic_or_global(args_.status, kBadIdStatus);
    }
    rows_.set(thread_, row);
    ptx::store_global(args_.pair_rows + first_pair_ + thread_, row);
    if (!kCopies && row >= 0) {
      const u8* source = x_row(thread_ / args_.token_picks);
      ptx::store_global(reinterpret_cast<u32*>(args_.rows) + row,
                        static_cast<u32>(source - args_.x));
    }
  }

  PW_INLINE void copy_tokens() const {
    const int spans = tokens_ * token_spans_.value;
    PW_NO_UNROLL
    for (int first = thread_ & ~31; first < spans; first += kScatterThreads) {
      const int span = first + lane_index();
      const int token = lesser(token_spans_.quotient(span), tokens_ - 1);
      // Spans past the last token land past the width.
      const int column = (span - (token * token_spans_.value)) * kSpanColumns;
      const InputSpan input = InputSpan::load(x_row(token), column, args_.width);
      if constexpr (kQuantised) {
        SpanFloats values;
        input.widen(values);
        const float scale = scale_down(values);
        store_copies(StoredSpan<Element::kE4M3>::rounded(values), scale, token, column);
      } else {
        store_copies(input, 1, token, column);
      }
    }
  }

 private:
  /// One scan sums rows and both kinds of tiles, in fields of this size.
  static constexpr int kFieldBits = 20;
  static_assert(kMaxPairs < 1 << kFieldBits);

  static PW_INLINE int field_of(u64 fields, int index) {
    return static_cast<int>(fields >> (index * kFieldBits)) & ((1 << kFieldBits) - 1);
  }

  [[nodiscard]] PW_INLINE const u8* x_row(int token) const {
    return args_.x + ((first_token_ + token) * args_.x_stride);
  }

  PW_INLINE void write_tiles(int product, int first_tile, gemm::TokenTile rest) const {
    const int size = args_.tile_tokens[product];
    PW_NO_UNROLL
    for (int tile = first_tile; rest.count > 0; ++tile) {
      ptx::store_global(args_.tiles[product] + tile,
                        gemm::TokenTile{rest.expert, rest.first, lesser(rest.count, size), 0});
      rest.first += size;
      rest.count -= size;
    }
  }

  template <class Span>
  PW_INLINE void store_copies(const Span& span, float scale, int token, int column) const {
    if (column >= args_.width) return;
    for (int pick = 0; pick < args_.token_picks; ++pick) {
      const i64 row = rows_[(token * args_.token_picks) + pick];
      if (row < 0) continue;
      span.store(args_.rows + (row * args_.width * Span::kBytes), column, args_.width);
      if (kQuantised && column % gemm::kScaleBlock == 0) {
        const i64 block = column / gemm::kScaleBlock;
        ptx::store_global(args_.scales + (block * args_.pairs()) + row, scale);
      }
    }
  }

  const Scatter& args_;
  Divisor token_spans_;
  int first_token_;
  int tokens_;
  int first_pair_;
  int pairs_;
  int thread_ = ptx::thread_index();
  // For each expert, its pairs before this block's, and the rest.
  SharedArray<int> earlier_{ptx::shared_base()};
  SharedArray<int> others_{earlier_.address(kMaxExperts)};
  // For each of this block's pairs.
  SharedArray<int> experts_{others_.address(kMaxExperts)};
  SharedArray<int> rows_{experts_.address(kScatterThreads)};
};

PW_KERNEL(moe_scatter, kScatterThreads, 1, ScatterArgs) {
  ptx::let_next_kernel_start();
  const ScatterBlock block(args);
  block.clear_counts();
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  if constexpr (kCopies) block.prefetch_tokens();
  block.count_pairs();
  ptx::sync_block();
  block.place_experts();
  ptx::sync_block();
  block.place_pairs();
  if constexpr (kCopies) {
    ptx::sync_block();
    block.copy_tokens();
  }
}

}  // namespace pagewarp::moe
