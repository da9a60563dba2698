// The blocks that share one row. Before sm_90, a block is a cluster by itself.
//
// Each block sends what it knows to all of them, and waits on an mbarrier of its own for what they
// send. So none reads another's memory, and each may end as soon as it is done.
#pragma once

#include "device/block_scan.cuh"
#include "device/cluster_mail.h"
#include "device/ptx/cluster_send.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"

namespace pagewarp {

/// What a warp tells all the others.
using Letter = Vector<u32, 4>;

/// Every thread of every block calls each member that is not const.
class Cluster {
 public:
  /// Returns once all its blocks can be sent to. `size` is a power of two.
  static PW_INLINE Cluster assemble(int size, ptx::SharedAddress barriers,
                                    ptx::SharedAddress mail) {
    const Cluster cluster(size, barriers, mail);
    if constexpr (kExists) {
      if (size > 1) {
        if (ptx::thread_index() <= kWordBox)
          ptx::mbarrier_init(cluster.barrier(ptx::thread_index()), 1);
        ptx::fence_mbarrier_init();
        ptx::meet_cluster();
      }
    }
    return cluster;
  }

  /// This block by itself, with no means to exchange.
  static PW_INLINE Cluster alone() { return {1, 0, 0}; }

  /// The first block goes on alone, and the others end.
  PW_INLINE void disband() { size_ = 1; }

  [[nodiscard]] PW_INLINE int size() const { return kExists ? size_ : 1; }
  [[nodiscard]] PW_INLINE int rank() const { return ptx::block_index() & (size() - 1); }
  [[nodiscard]] PW_INLINE int warps() const { return size() * kClusterBlockWarps; }
  [[nodiscard]] PW_INLINE int warp() const {
    return (rank() * kClusterBlockWarps) + (ptx::thread_index() >> 5);
  }
  [[nodiscard]] PW_INLINE bool is_first_thread() const {
    return rank() == 0 && ptx::thread_index() == 0;
  }

  template <class Visit>
  PW_INLINE void for_each_rank(Visit visit) const {
    PW_UNROLL
    for (int rank = 0; rank < kMaxCluster; ++rank) {
      if (rank == 0 || rank < size()) visit(rank);
    }
  }

  /// Waits for the letters of all the warps, which last until the next exchange. Two boxes take
  /// turns, so a warp that has the letters of one turn knows that those of the last have been read.
  PW_INLINE SharedArray<Letter> exchange(const Letter& letter) {
    const int box = turns_ & 1;
    const u32 parity = turns_ >> 1 & 1;
    turns_ ^= 1 + (2 * box);
    const SharedArray<Letter> letters{SharedArray<Letter>{mail_}.address(box * warps())};
    if constexpr (kExists) {
      if (size() > 1) {
        ptx::sync_warp();
        if (lane_index() < size())
          ptx::send_to(lane_index(), letters.address(warp()), letter, barrier(box));
        receive(box, parity, 16 * warps());
        return letters;
      }
    }
    if (lane_index() == 0) letters.set(warp(), letter);
    ptx::sync_block();
    return letters;
  }

  /// Each warp's letter has the sums of its threads' values.
  PW_INLINE SharedArray<Letter> exchange_sums(const Letter& values) {
    return exchange(sums_of_lanes(values));
  }

  /// The sums of the letters of the first `blocks` blocks. Whole warps call it.
  static PW_INLINE Letter sums_of(SharedArray<Letter> letters, int blocks) {
    Letter own{};
    PW_UNROLL
    for (int first = 0; first < kMaxCluster * kClusterBlockWarps; first += 32) {
      const int warp = first + lane_index();
      const Letter letter = warp < blocks * kClusterBlockWarps ? letters[warp] : Letter{};
      PW_UNROLL
      for (int i = 0; i < 4; ++i) own.at[i] += letter.at[i];
    }
    return sums_of_lanes(own);
  }

  /// The sum of this lane's `word` in the warp of index `sender` of each of several blocks. An
  /// exchange must come between two calls.
  PW_INLINE u32 sum_across(int sender, u32 word) {
    u32 sum = 0;
    if constexpr (kExists) {
      const SharedArray<u32> words{SharedArray<Letter>{mail_}.address(2 * warps()) +
                                   (4 * lane_index())};
      if (ptx::thread_index() >> 5 == sender) {
        for_each_rank(
            [&](int to) { ptx::send_to(to, words.address(32 * rank()), word, barrier(kWordBox)); });
      }
      receive(kWordBox, turns_ >> 2, 4 * 32 * size());
      turns_ ^= 4;
      for_each_rank([&](int from) { sum += words[32 * from]; });
    }
    return sum;
  }

  /// Stores four words in the first of several blocks. Any thread may call it, between an exchange
  /// and `hand_over`.
  PW_INLINE void send_to_first(ptx::SharedAddress target, const Letter& words) const {
    if constexpr (kExists) ptx::send_to(0, target, words, barrier(kWordBox));
  }

  /// The first block waits for the `bytes` that all have sent it. The cluster must then disband.
  PW_INLINE void hand_over(int bytes) const {
    if constexpr (kExists) {
      if (rank() == 0) receive(kWordBox, turns_ >> 2, bytes);
    }
  }

 private:
  static constexpr bool kExists = PW_FEATURE_ARCH >= 90;
  static constexpr int kWordBox = 2;

  PW_INLINE Cluster(int size, ptx::SharedAddress barriers, ptx::SharedAddress mail)
      : size_(size), barriers_(barriers), mail_(mail) {}

  static PW_INLINE Letter sums_of_lanes(Letter values) {
    for (u32& value : values.at) value = ptx::sum_of_lanes(static_cast<int>(value));
    return values;
  }

  [[nodiscard]] PW_INLINE ptx::SharedAddress barrier(int box) const {
    return barriers_ + (8 * box);
  }

  PW_INLINE void receive(int box, u32 parity, int bytes) const {
    if (ptx::thread_index() == 0) ptx::mbarrier_arrive_expecting(barrier(box), bytes);
    ptx::mbarrier_wait(barrier(box), parity);
  }

  int size_;
  ptx::SharedAddress barriers_;
  ptx::SharedAddress mail_;
  int turns_ = 0;  ///< Two bits count the exchanges, and a third the sums across.
};

}  // namespace pagewarp
