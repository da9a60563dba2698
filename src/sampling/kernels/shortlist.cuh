// The scores of a row that reach a rising bound, however many, shared out over a cluster.
//
// Each warp owns a run of the selected chunks, and each lane lists its scores in shared memory. A
// warp whose lists hold all of its run never reads the row again. Any other reads its run piece by
// piece, at each visit, until the bound has risen enough.
#pragma once

#include "device/cluster_mail.cuh"
#include "sampling/kernels/chunks.cuh"

namespace pagewarp::sampling {

/// A mass in parts of 16 bits, which a whole cluster can add up.
PW_INLINE Letter parts_of(u64 mass) {
  Letter parts;
  PW_UNROLL
  for (int i = 0; i < 4; ++i) parts.at[i] = static_cast<u32>(mass >> (16 * i)) & 0xFFFF;
  return parts;
}

PW_INLINE u64 mass_in(const Letter& parts) {
  u64 mass = 0;
  PW_UNROLL
  for (int i = 0; i < 4; ++i) mass += u64{parts.at[i]} << (16 * i);
  return mass;
}

/// Every thread of the cluster calls each member, and no call has a lower bound than the last,
/// except after `start_over`.
class Shortlist {
 public:
  /// Of the chunks that are selected. It overwrites their summaries.
  PW_INLINE Shortlist(const Problem& problem, const Chunks& chunks, Cluster& cluster)
      : chunks_(chunks), cluster_(cluster), slots_(problem.list_slots) {}

  /// Calls `visit(scores)` for fours of this thread's scores from `least` up, among some that are
  /// less.
  template <class Visit>
  PW_INLINE void for_each(float least, Visit visit) {
    const auto [start, end] =
        Chunks::run_of((cluster_.rank() * kRowWarps) + warp_index(), cluster_);
    int next = whole_ ? end : start;
    whole_ = true;
    PW_NO_UNROLL
    while (true) {
      if (next < end) next = fill(next, end, least);
      thin_out(least, visit);
      if (next >= end) return;
      whole_ = false;
    }
  }

  /// Lets the next call have any bound. Returns that it can.
  PW_INLINE bool start_over() {
    chunks_.select_all();
    end_ = first_slot();  // This warp may now have no chunks, and so never fill its list again.
    whole_ = false;
    return true;
  }

  /// The weight of the tokens from `cut` up.
  PW_INLINE float total(float cut) {
    return weight_of(mass_before(cluster_.size(), weigh_runs(cut)));
  }

  /// Picks among those tokens. One thread of the cluster calls `take(token)`.
  template <class Take>
  PW_INLINE void pick(float cut, u64 fraction, Take take) {
    const SharedArray<Letter> masses = weigh_runs(cut);
    const int first_warp = cluster_.rank() * kRowWarps;
    const u64 target = share_of(fraction, mass_before(cluster_.size(), masses)) -
                       mass_before(cluster_.rank(), masses);
    const u64 own = lane_index() < kRowWarps ? mass_in(masses[first_warp + lane_index()]) : 0;
    const u64 own_target = target - (sum_through_lane<kRowWarps>(own) - own);
    const int warp = ptx::first_lane(own_target < own);
    if (warp >= 0) pick_in_run(first_warp + warp, cut, ptx::shuffle(own_target, warp), take);
  }

 private:
  static PW_INLINE ptx::SharedAddress first_slot() {
    return shared_at<float>(RowMemory::kTopsOrLists).address(ptx::thread_index());
  }

  static PW_INLINE void append_if(bool stays, float score, ptx::SharedAddress& end) {
    if (!stays) return;
    ptx::store_shared(end, score);
    end += kSlotBytes;
  }

  /// Lists anew, from chunk `next` until a list could overflow. Returns the first that is left.
  PW_INLINE int fill(int next, int end, float least) {
    const ptx::SharedAddress last_start = first_slot() + ((slots_ - kLeastSlots) * kSlotBytes);
    end_ = first_slot();
    PW_NO_UNROLL
    do {
      const Batch batch = chunks_.read_start({next, end}, least);
      PW_UNROLL
      for (int i = 0; i < 4 * kPassLoads; ++i) append_if(batch.passes(i), batch.score(i), end_);
      next += kPassLoads;
    } while (next < end && !ptx::any_lane(end_ > last_start));
    return next;
  }

  /// Visits the list, and drops from it what is below `least`.
  template <class Visit>
  PW_INLINE void thin_out(float least, Visit visit) {
    const ptx::SharedAddress end = end_;
    end_ = first_slot();
    PW_NO_UNROLL
    for (ptx::SharedAddress slot = first_slot(); slot < end; slot += 4 * kSlotBytes) {
      Four scores;
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        const ptx::SharedAddress address = slot + (i * kSlotBytes);
        scores.at[i] = address < end ? ptx::load_shared<float>(address) : minus_infinity();
      }
      for (const float score : scores.at) append_if(score >= least, score, end_);
      visit(scores);
    }
  }

  /// The mass from `cut` up in the run of each warp.
  PW_INLINE SharedArray<Letter> weigh_runs(float cut) {
    u64 mass = 0;
    for_each(cut, [&](const Four& scores) {
      for (const float score : scores.at) mass += chunks_.mass_from(cut, score);
    });
    return cluster_.exchange_sums(parts_of(mass));
  }

  static PW_INLINE u64 mass_before(int rank, SharedArray<Letter> masses) {
    return mass_in(Cluster::sums_of(masses, rank));
  }

  /// The whole block reads the run of one warp, whose mass is above `target`.
  template <class Take>
  PW_INLINE void pick_in_run(int warp, float cut, u64 target, Take take) const {
    const auto [start, end] = Chunks::run_of(warp, cluster_);
    Team team;
    PW_NO_UNROLL
    for (int first = start; first < end; first += kRowWarps) {
      const int number = first + warp_index();
      const int column = chunks_.selected_column(lesser(number, end - 1));
      const Four scores = chunks_.row().load(column);
      u64 masses[4];
      PW_UNROLL
      for (int i = 0; i < 4; ++i)
        masses[i] = number < end ? chunks_.mass_from(cut, scores.at[i]) : 0;
      auto [before, total] = team.scan(masses[0] + masses[1] + masses[2] + masses[3]);
      Token token{-1, 0};
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (target - before < masses[i]) token = {column + i, scores.at[i]};
        before += masses[i];
      }
      if (token.column >= 0) take(token);
      if (target < total) return;
      target -= total;
    }
  }

  const Chunks& chunks_;
  Cluster& cluster_;
  int slots_;
  ptx::SharedAddress end_ = first_slot();  ///< Of this thread's list.
  bool whole_ = false;                     ///< Whether this warp's lists have all of its run.
};

}  // namespace pagewarp::sampling
