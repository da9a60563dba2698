// The instructions that every architecture has. portable_test.cc says what each case must give.
#pragma once

#include "device/ptx/atomic_max.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/thread.cuh"
#include "kernels/args.h"

namespace pagewarp::test {

using Words = Vector<u32, 4>;

/// Input and output are rows with one word for each thread.
class Thread {
 public:
  explicit PW_INLINE Thread(const Args& args) : args_(args) {}

  PW_INLINE void indices() const {
    put(ptx::block_index(), (ptx::block_count() * 1000000) + (ptx::block_index() * 1000) + index_);
    if (ptx::block_index() == 0) put(ptx::block_count(), shared_ % 1024);
  }

  PW_INLINE void shuffles() const {
    put(0, ptx::shuffle(get(0), (index_ * 5) + 3));
    put(1, ptx::shuffle_xor(get(0), 9));
    put(2, ptx::shuffle_up(get(0), 3));
  }

  PW_INLINE void wide_shuffle() const {
    const u64 value = ptx::shuffle_xor((u64{get(1)} << 32) | get(0), 31);
    put(0, static_cast<u32>(value));
    put(1, static_cast<u32>(value >> 32));
  }

  PW_INLINE void vote() const { put(0, ptx::any_lane(get(0) != 0) ? 1 : 0); }

  PW_INLINE void first_lane() const { put(0, ptx::first_lane(get(0) != 0)); }

  PW_INLINE void lane_summaries() const {
    const int value = static_cast<int>(get(0));
    put(0, ptx::lanes_where(value < 0));
    put(1, ptx::sum_of_lanes(value));
    put(2, ptx::min_of_lanes(value));
    put(3, ptx::max_of_lanes(value));
  }

  PW_INLINE void bit_counts() const {
    put(0, ptx::count_bits(get(0)));
    put(1, ptx::leading_zeros(get(0)));
  }

  PW_INLINE void sync_warp() const {
    ptx::store_shared(slot(index_), get(0));
    ptx::sync_warp();
    put(0, ptx::load_shared<u32>(slot(index_ ^ 31)));
  }

  PW_INLINE void sync_block(int threads) const {
    if (index_ >= threads) return;
    ptx::store_shared(slot(index_), get(0));
    ptx::sync_block();
    put(0, ptx::load_shared<u32>(slot(threads - 1 - index_)));
  }

  /// Warps 0 and 1 each hand rows to the warp two above, through a `full` and an `empty` barrier.
  PW_INLINE void named_barriers() const {
    const int full = 1 + (index_ / 32 % 2);
    const int empty = full + 13;
    for (int row = 0; row < kHandovers; ++row) {
      if (index_ < 64) {
        ptx::store_shared(slot(index_), get(row));
        ptx::arrive_named(full, 64);
        ptx::sync_named(empty, 64);
      } else {
        ptx::sync_named(full, 64);
        put(row, ptx::load_shared<u32>(slot(index_ - 64)));
        ptx::arrive_named(empty, 64);
      }
    }
  }

  /// Each half of the block votes. In row r, only thread 37 r is against.
  PW_INLINE void all_at_barrier() const {
    for (int row = 0; row < 5; ++row) {
      put(row, ptx::all_at_barrier(1 + (index_ / 64), 64, index_ != 37 * row) ? 1U : 0U);
    }
  }

  PW_INLINE void shared_vectors() const {
    ptx::store_shared(chunk(index_), ptx::load_global(in_chunk(index_)));
    ptx::sync_warp();
    ptx::store_shared(chunk(index_ ^ 1) + 6, u16{0xABCD});
    ptx::sync_warp();
    put_chunk(index_, ptx::load_shared<Words>(chunk(index_)));
  }

  PW_INLINE void shared_atomics() const {
    if (index_ < 4) ptx::store_shared(slot(index_), 0);
    ptx::sync_block();
    const int value = static_cast<int>(get(0));
    ptx::atomic_add_shared(slot(0), value);
    ptx::atomic_min_shared(slot(1), value);
    ptx::atomic_max_shared(slot(2), value);
    const int ticket = ptx::atomic_add_shared(slot(3), 1);
    ptx::store_global(args_.out + 4 + ticket, static_cast<u32>(ticket));
    ptx::sync_block();
    if (index_ < 4) put(0, ptx::load_shared<u32>(slot(index_)));
  }

  PW_INLINE void global_or() const { ptx::atomic_or_global(args_.out + (index_ % 2), get(0)); }
  PW_INLINE void global_max() const { ptx::atomic_max_global(args_.out + (index_ % 2), get(0)); }

  /// Block b writes floats 4(b + 2) onwards, and the last to arrive adds up what all have written.
  PW_INLINE void last_block_sums() const {
    if (index_ != 0) return;
    auto* parts = reinterpret_cast<Vector<float, 4>*>(args_.out) + 2;
    const auto part = static_cast<float>(ptx::block_index());
    ptx::store_global(parts + ptx::block_index(), {{part, 2 * part, 3 * part, 4 * part}});
    const u32 last = ptx::block_count() - 1;
    if (ptx::count_arrival(args_.out, last) != last) return;
    Vector<float, 4> sums{};
    for (int block = 0; block < ptx::block_count(); ++block) {
      const auto whole = ptx::load_global_fresh(parts + block);
      const auto half =
          ptx::load_global_fresh(reinterpret_cast<const Vector<float, 2>*>(parts + block) + 1);
      sums = {{sums.at[0] + whole.at[0], sums.at[1] + whole.at[3], sums.at[2] + half.at[0],
               sums.at[3] + half.at[1]}};
    }
    ptx::store_global(parts - 1, sums);
  }

  PW_INLINE void add_to_previous() const { put(0, ptx::load_global(args_.out + index_) + get(0)); }

  PW_INLINE void arithmetic() const {
    put(0, ptx::bits_of(ptx::fma(number(0), number(1), number(2))));
    put(1, ptx::bits_of(ptx::max(number(3), number(4))));
  }

  PW_INLINE void pack() const {
    put(0, args_.type == Element::kF16 ? ptx::pack<Element::kF16>(number(0), number(1))
                                       : ptx::pack<Element::kBF16>(number(0), number(1)));
  }

  /// Three groups, of which the second is empty. Every third thread copies zeros.
  PW_INLINE void copy_async() const {
    const bool valid = index_ % 3 != 0;
    const int second = kThreads + index_;
    ptx::copy_async(chunk(index_), valid ? in_chunk(index_) : nullptr, valid);
    ptx::commit_copies();
    ptx::commit_copies();
    ptx::copy_async(chunk(second), valid ? in_chunk(second) : nullptr, valid,
                    ptx::streaming_policy());
    ptx::commit_copies();
    ptx::wait_copies<2>();
    put_chunk(index_, ptx::load_shared<Words>(chunk(index_)));
    ptx::wait_copies<0>();
    put_chunk(second, ptx::load_shared<Words>(chunk(second)));
  }

  /// The lower half of each chunk of the input replaces the upper half, and the other way round in
  /// odd threads. Every third thread copies zeros.
  PW_INLINE void copy_async_half() const {
    const int half = index_ % 2;
    const bool valid = index_ % 3 != 0;
    ptx::store_shared(chunk(index_), ptx::load_global(in_chunk(index_)));
    ptx::sync_block();
    ptx::copy_async_half(chunk(index_) + (8 * (1 - half)),
                         valid ? args_.in + (4 * index_) + (2 * half) : nullptr, valid);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    put_chunk(index_, ptx::load_shared<Words>(chunk(index_)));
  }

  /// Each thread copies one word to its neighbour's slot. Every third thread copies zeros.
  PW_INLINE void copy_async_word() const {
    const bool valid = index_ % 3 != 0;
    ptx::prefetch_line(args_.in + index_);
    ptx::copy_async_word(slot(index_ ^ 1), valid ? args_.in + index_ : nullptr, valid);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    ptx::sync_warp();
    put(0, ptx::load_shared<u32>(slot(index_)));
  }

  PW_INLINE void load_matrices() const {
    ptx::store_shared(chunk(index_), ptx::load_global(in_chunk(index_)));
    ptx::sync_block();
    u32 plain[4];
    u32 transposed[4];
    ptx::load_matrices(plain, chunk(index_ * 5 % kThreads));
    ptx::load_matrices_transposed(transposed, chunk(index_ * 5 % kThreads));
    for (int i = 0; i < 4; ++i) {
      put(i, plain[i]);
      put(4 + i, transposed[i]);
    }
  }

  PW_INLINE void mma() const {
    const u32 a[4] = {get(0), get(1), get(2), get(3)};
    float d[4] = {number(6), number(7), number(8), number(9)};
    if (args_.type == Element::kF16) {
      ptx::mma<Element::kF16>(d, a, get(4), get(5));
    } else {
      ptx::mma<Element::kBF16>(d, a, get(4), get(5));
    }
    for (int i = 0; i < 4; ++i) put(i, ptx::bits_of(d[i]));
  }

 private:
  [[nodiscard]] PW_INLINE u32 get(int row) const {
    return ptx::load_global(args_.in + (row * kThreads) + index_);
  }
  [[nodiscard]] PW_INLINE float number(int row) const { return ptx::float_from_bits(get(row)); }
  [[nodiscard]] PW_INLINE ptx::SharedAddress slot(int i) const { return shared_ + (4 * i); }
  [[nodiscard]] PW_INLINE ptx::SharedAddress chunk(int i) const { return shared_ + (16 * i); }
  [[nodiscard]] PW_INLINE const Words* in_chunk(int i) const {
    return reinterpret_cast<const Words*>(args_.in) + i;
  }

  PW_INLINE void put(int row, u32 value) const {
    ptx::store_global(args_.out + (row * kThreads) + index_, value);
  }
  PW_INLINE void put_chunk(int i, Words value) const {
    ptx::store_global(reinterpret_cast<Words*>(args_.out) + i, value);
  }

  const Args& args_;
  int index_ = ptx::thread_index();
  ptx::SharedAddress shared_ = ptx::shared_base();
};

PW_KERNEL(portable_cases, kThreads, 1, Args) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Thread thread(args);
  // clang-format off
  switch (args.which) {
    case Case::kIndices: return thread.indices();
    case Case::kShuffles: return thread.shuffles();
    case Case::kWideShuffle: return thread.wide_shuffle();
    case Case::kVote: return thread.vote();
    case Case::kFirstLane: return thread.first_lane();
    case Case::kLaneSummaries: return thread.lane_summaries();
    case Case::kBitCounts: return thread.bit_counts();
    case Case::kSyncWarp: return thread.sync_warp();
    case Case::kSyncBlock: return thread.sync_block(kThreads);
    case Case::kSyncAfterExit: return thread.sync_block(64);
    case Case::kNamedBarriers: return thread.named_barriers();
    case Case::kAllAtBarrier: return thread.all_at_barrier();
    case Case::kSharedVectors: return thread.shared_vectors();
    case Case::kSharedAtomics: return thread.shared_atomics();
    case Case::kGlobalOr: return thread.global_or();
    case Case::kGlobalMax: return thread.global_max();
    case Case::kLastBlockSums: return thread.last_block_sums();
    case Case::kAddToPrevious: return thread.add_to_previous();
    case Case::kArithmetic: return thread.arithmetic();
    case Case::kPack: return thread.pack();
    case Case::kCopyAsync: return thread.copy_async();
    case Case::kCopyAsyncHalf: return thread.copy_async_half();
    case Case::kCopyAsyncWord: return thread.copy_async_word();
    case Case::kLoadMatrices: return thread.load_matrices();
    case Case::kMma: return thread.mma();
    default: return;
  }
  // clang-format on
}

}  // namespace pagewarp::test
