// The tokens of a row that reach a bound, if they are few: in one block, by rising column.
//
// Each warp of a cluster reads a run of the selected chunks into a tray of its own. The warps then
// tell each other their counts, and send what they have to its place in the first block's list.
#pragma once

#include "device/cluster_mail.cuh"
#include "sampling/kernels/chunks.cuh"

namespace pagewarp::sampling {

/// Every thread calls each member.
class Candidates {
 public:
  PW_INLINE Candidates(const Problem& problem, const Chunks& chunks)
      : problem_(problem), chunks_(chunks) {}

  /// Comes first, in the whole cluster. Takes the tokens from `least` up out of the selected
  /// chunks, or returns false if they are too many. Either way it may overwrite the summaries.
  PW_INLINE bool gather(Cluster& cluster, float least) {
    if (!are_likely_few()) return false;
    const int warp = (cluster.rank() * kRowWarps) + warp_index();
    int own = fill_tray(Chunks::run_of(warp, cluster), least);
    if (cluster.size() > 1 && own % 2 == 1) {  // Tokens are sent in pairs.
      if (lane_index() == 0) tray().set(own, {0, minus_infinity()});
      ++own;
    }
    const auto letters = cluster.exchange({{static_cast<u32>(own), 0, 0, 0}});
    int before = 0;
    PW_NO_UNROLL
    for (int first = 0; first < cluster.warps(); first += 32) {
      const int other = first + lane_index();
      const int count = other < cluster.warps() ? ptx::load_shared<int>(letters.address(other)) : 0;
      count_ += count;
      before += other < warp ? count : 0;
    }
    count_ = ptx::sum_of_lanes(count_);
    before = ptx::sum_of_lanes(before);
    if (count_ > kCapacity) return false;
    if (cluster.size() > 1) {
      PW_NO_UNROLL
      for (int i = 2 * lane_index(); i < own; i += 64) {
        const auto pair = ptx::load_shared<Letter>(tray().address(i));
        cluster.send_to_first(tokens().address(before + i), pair);
      }
      cluster.hand_over(count_ * static_cast<int>(sizeof(Token)));
    } else {
      PW_NO_UNROLL
      for (int i = lane_index(); i < own; i += 32) tokens().set(before + i, tray()[i]);
      ptx::sync_block();
    }
    return true;
  }

  PW_INLINE Team& team() { return team_; }
  [[nodiscard]] PW_INLINE int count() const { return count_; }
  [[nodiscard]] static PW_INLINE float score(int number) {
    return ptx::load_shared<float>(tokens().address(number) + 4);
  }

  /// Memory for a score of each token, which `gather` leaves free.
  static PW_INLINE SharedArray<float> spare() { return {tokens().address(kCapacity)}; }

  /// Calls `visit(score)` for this thread's tokens, whatever the bound.
  template <class Visit>
  PW_INLINE void for_each(float /*least*/, Visit visit) const {
    PW_NO_UNROLL
    for (int i = ptx::thread_index(); i < count_; i += kRowThreads) visit(score(i));
  }

  /// It cannot take a lower bound.
  static PW_INLINE bool start_over() { return false; }

  /// The weight of the tokens from `cut` up.
  PW_INLINE float total(float cut) {
    constexpr int kLowBits = 22;  // So that the sums of both parts have 32 bits.
    u64 mass = 0;
    for_each(cut, [&](float score) { mass += chunks_.mass_from(cut, score); });
    u32 parts[2] = {static_cast<u32>(mass) % (1U << kLowBits), static_cast<u32>(mass >> kLowBits)};
    team_.sum(parts);
    return weight_of(parts[0] + (u64{parts[1]} << kLowBits));
  }

  /// Picks among those tokens. One thread calls `take(token)`.
  template <class Take>
  PW_INLINE void pick(float cut, u64 fraction, Take take) {
    const int each = (count_ + kRowThreads - 1) / kRowThreads;
    const int first = ptx::thread_index() * each;
    int last = lesser(first + each, count_) - 1;
    u64 own = 0;
    u64 of_last = 0;
    PW_NO_UNROLL
    for (int i = first; i <= last; ++i) own += of_last = chunks_.mass_from(cut, score(i));
    const auto [before, total] = team_.scan(own);
    const u64 target = share_of(fraction, total) - before;
    if (target >= own) return;
    PW_NO_UNROLL
    for (own -= of_last; target < own;) own -= chunks_.mass_from(cut, score(--last));
    take(tokens()[last]);
  }

 private:
  static constexpr int kCapacity = 2048;

  static PW_INLINE SharedArray<Token> tokens() { return shared_at<Token>(RowMemory::kTopsOrLists); }

  /// The trays share what the tokens leave of the memory for lists.
  static constexpr int tray_size(int list_slots) {
    return ((list_slots * kSlotBytes / static_cast<int>(sizeof(Token))) - kCapacity) / kRowWarps;
  }
  [[nodiscard]] PW_INLINE SharedArray<Token> tray() const {
    const int warp = ptx::thread_index() >> 5;
    return {tokens().address(kCapacity + (warp * tray_size(problem_.list_slots)))};
  }

  /// If n tokens are scattered over c chunks, they leave out a share of about exp(-n / c).
  [[nodiscard]] PW_INLINE bool are_likely_few() const {
    if (Chunks::selected() <= kMostUnsharedChunks) return true;
    const auto all = static_cast<float>(chunks_.count());
    const float left_out = all * ptx::exp2(-kLog2E * 0.9F * kCapacity * ptx::reciprocal(all));
    return left_out < static_cast<float>(chunks_.count() - Chunks::selected());
  }

  /// Returns the count, or an even number over kCapacity if the tray is too small.
  [[nodiscard]] PW_INLINE int fill_tray(Run run, float least) const {
    int count = 0;
    PW_NO_UNROLL
    for (; run.start < run.end; run.start += kPassLoads) {
      const Batch batch = chunks_.read_start(run, least);
      u32 own = 0;  // A byte for each chunk.
      PW_UNROLL
      for (int i = 0; i < 4 * kPassLoads; ++i) own += batch.passes(i) ? 1U << (i / 4 * 8) : 0;
      const u32 through = sum_through_lane(own);
      const u32 totals = ptx::shuffle(through, 31);
      ptx::SharedAddress next[kPassLoads];
      PW_UNROLL
      for (int i = 0; i < kPassLoads; ++i) {
        next[i] = tray().address(count + byte_of(through - own, i));
        count += byte_of(totals, i);
      }
      if (count > tray_size(problem_.list_slots)) return 2 * kCapacity;
      PW_UNROLL
      for (int i = 0; i < 4 * kPassLoads; ++i) {
        if (!batch.passes(i)) continue;
        ptx::store_shared(next[i / 4], Token{batch.columns[i / 4] + (i % 4), batch.score(i)});
        next[i / 4] += sizeof(Token);
      }
    }
    return count;
  }

  static PW_INLINE int byte_of(u32 word, int i) { return static_cast<int>(word >> (8 * i) & 0xFF); }

  const Problem& problem_;
  const Chunks& chunks_;
  Team team_;
  int count_ = 0;
};

}  // namespace pagewarp::sampling
