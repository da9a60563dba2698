// The query rows that a block holds in shared memory, as the B operand of its products.
#pragma once

#include "device/block_scan.cuh"
#include "device/convert.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/tile.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "indexer/kernels/integer_fp4.cuh"
#include "indexer/kernels/problem.h"
#include "indexer/kernels/widen_fp4.cuh"

namespace pagewarp::indexer {

inline constexpr int kHeads = kConfig.form.heads;
inline constexpr bool kFp4 = kConfig.form.fp4;
inline constexpr int kThreads = kConfig.threads();

/// What a product multiplies.
enum class Numbers : int { kFloats, kIntegers };

template <Numbers kNumbers>
struct Queries {
  static constexpr bool kIntegers = kNumbers == Numbers::kIntegers;
  static constexpr int kRowBytes = kIntegers ? kChannels : kConfig.query_bytes();
  static constexpr int kDepthSteps = kRowBytes / 32;
  using Rows = Tile<kHeads, kRowBytes>;

  static PW_INLINE Rows tile(int token) {
    return {ptx::shared_base() + (kIntegers ? kConfig.integers_at() : 0) + (token * Rows::kBytes)};
  }

  /// Of each 16 heads, a lane needs the weights of two adjacent ones and of the two that are 8
  /// later. Those four lie together.
  static PW_INLINE ptx::SharedAddress weight_address(int token, int head) {
    constexpr int kStart = kIntegers ? kConfig.integer_weights_at() : kConfig.weights_at();
    const int place = (head & ~15) | ((head & 6) << 1) | ((head & 8) >> 2) | (head & 1);
    return ptx::shared_base() + kStart + (((token * kHeads) + place) * 4);
  }
};

using FloatQueries = Queries<Numbers::kFloats>;
using IntegerQueries = Queries<Numbers::kIntegers>;

PW_INLINE SharedArray<Span> row_spans() { return {ptx::shared_base() + kConfig.spans_at()}; }

inline constexpr int kRowChunks = data_bytes(kFp4) / 16;
inline constexpr int kTokenChunks = kHeads * kRowChunks;

/// The most chunks that a thread loads at once.
inline constexpr int kRounds = lesser(ceil_div(kConfig.tokens * kTokenChunks, kThreads), 4);

/// Calls `place(round, token, head, chunk)` for 16-byte chunks of the stored queries from `first`
/// on, a whole warp at a time.
template <class Place>
PW_INLINE void for_each_round(u32 first, int tokens, Place place) {
  u32 thread = ptx::thread_index();
  // The shuffle stops the compiler from keeping these addresses in registers throughout the kernel.
  if constexpr (kConfig.has_integers()) thread = ptx::shuffle(thread, lane_index());
  thread %= kThreads;  // Tells the compiler.
  PW_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const u32 index = first + (round * kThreads) + thread;
    const int token = static_cast<int>(index / kTokenChunks);
    if (token < tokens) place(round, token, (index / kRowChunks) % kHeads, index % kRowChunks);
  }
}

/// Widened channels are stored in the order in which a lane holds those of a key.
PW_INLINE void store_widened(FloatQueries::Rows tile, int head, int chunk, Vector<u32, 4> stored,
                             u32 scale_word) {
  if constexpr (kFp4) {
    u32 pairs[1][kBlockPairs];
    widen_fp4<1>({stored}, {(scale_word >> (8 * chunk)) & 255}, pairs);
    PW_UNROLL
    for (int i = 0; i < kBlockPairs; ++i) {
      ptx::store_shared(tile.chunk(head, i) + (4 * chunk), pairs[0][i]);
    }
  } else {
    Vector<u32, 4> low;
    Vector<u32, 4> high;
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      low.at[i] = widen_pair<Element::kE4M3, Element::kF16, 0>(stored.at[i]);
      high.at[i] = widen_pair<Element::kE4M3, Element::kF16, 1>(stored.at[i]);
    }
    ptx::store_shared(tile.chunk(head, 2 * chunk), low);
    ptx::store_shared(tile.chunk(head, (2 * chunk) + 1), high);
  }
}

/// The head's least scale goes into its weight. Returns whether the head fits integers.
PW_INLINE bool store_integers(int token, int head, int chunk, Vector<u32, 4> stored,
                              BlockScales scales, float weight) {
  u32 words[kBlockWords];
  widen_to_int8(stored, BlockScales::byte_of(scales.shifts(), chunk), words);
  PW_UNROLL
  for (int i = 0; i < kBlockWords; ++i) {
    ptx::store_shared(IntegerQueries::tile(token).chunk(head, i) + (4 * chunk), words[i]);
  }
  if (chunk == 0) {
    ptx::store_shared(IntegerQueries::weight_address(token, head), weight * scales.least());
  }
  return scales.fit_integers() && weight_fits_integers(weight);
}

/// Returns whether this thread's chunks fit integers.
PW_INLINE bool widen_queries(const Problem& problem, int first_row, u32 first, int tokens) {
  Vector<u32, 4> stored[kRounds]{};
  u32 scales[kRounds]{};
  float weights[kRounds]{};
  for_each_round(first, tokens, [&](int round, int token, int head, int chunk) {
    const u8* row = problem.q.at(first_row + token, head);
    stored[round] = ptx::load_global(reinterpret_cast<const Vector<u32, 4>*>(row) + chunk);
    if (kFp4) scales[round] = ptx::load_global(problem.q_scales.at(first_row + token, head));
    if (kConfig.has_integers()) {
      weights[round] = ptx::load_global(problem.weights.at(first_row + token, head));
    }
  });
  bool fit = true;
  for_each_round(first, tokens, [&](int round, int token, int head, int chunk) {
    store_widened(FloatQueries::tile(token), head, chunk, stored[round], scales[round]);
    if constexpr (kConfig.has_integers()) {
      fit &= store_integers(token, head, chunk, stored[round], BlockScales(scales[round]),
                            weights[round]);
    }
  });
  return fit;
}

/// The whole block calls it. It closes one group of copies, after which the queries are there.
/// Returns whether this thread's part of them fits integers.
PW_INLINE bool start_queries(const Problem& problem, int first_row, int tokens) {
  bool fit = true;
  PW_NO_UNROLL
  for (int first = 0; first < tokens * kTokenChunks; first += kRounds * kThreads) {
    if constexpr (kConfig.widens()) {
      fit &= widen_queries(problem, first_row, first, tokens);
    } else {
      for_each_round(first, tokens, [&](int /*round*/, int token, int head, int chunk) {
        ptx::copy_async(FloatQueries::tile(token).chunk(head, chunk),
                        problem.q.at(first_row + token, head) + (16 * chunk), true);
      });
    }
  }
  PW_NO_UNROLL
  for (int i = ptx::thread_index(); i < tokens * kHeads; i += kThreads) {
    ptx::copy_async_word(FloatQueries::weight_address(i / kHeads, i % kHeads),
                         problem.weights.at(first_row + (i / kHeads), i % kHeads), true);
  }
  ptx::commit_copies();
  return fit;
}

}  // namespace pagewarp::indexer
