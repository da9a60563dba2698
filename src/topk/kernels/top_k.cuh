// The exact top k of each row, by a block or a cluster of them. A row takes the first way that it
// can:
//
// - One of at most k scores is listed.
// - One that fits in the block's registers is searched there.
// - A longer one is read once, for the scores that reach a threshold guessed from a sample. If they
//   are at least k and fit in the registers, they hold the answer and are searched likewise. If
//   not, their count corrects the guess for a second attempt.
// - If they are too few because one value fills much of the row, as a mask's -inf does, a second
//   pass counts that value, and a third writes the picks.
// - If k is too large for the list, the sample gives a band of scores around the k-th. One pass
//   lists those and counts the higher ones, the list is searched, and a second pass writes the
//   picks. Only the kernel for clusters has this way.
// - Otherwise the search reads the row in each of its rounds, and once more to write the picks.
//
// Each block of a cluster does all that for a segment of the row. They add up their histograms and
// counts, so they make the same choices, and each writes the picks of its segment.
//
// The sample decides only how long a row takes, never what is picked.
#pragma once

#include "device/block_scan.cuh"
#include "device/block_sums.cuh"
#include "device/cluster_mail.cuh"
#include "device/held_keys.cuh"
#include "device/key_search.cuh"
#include "device/order_key.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "topk/kernels/candidates.cuh"
#include "topk/kernels/output.cuh"
#include "topk/kernels/problem.h"
#include "topk/kernels/sample.cuh"
#include "topk/kernels/segment.cuh"
#include "topk/kernels/types.cuh"

namespace pagewarp::topk {

static_assert(kMaxThreads == 32 * kClusterBlockWarps);
static_assert(kMaxCluster * kMailBytes <= 2 * SharedLayout{kMaxThreads}.capacity());
static_assert(kKeysPerThread == HeldKeys::kMaxSize);
static_assert(SharedLayout::kCounters - SharedLayout::kSums >= BlockSums::kSharedBytes);
static_assert(SharedLayout::kSearch + KeySearch::shared_bytes(32) == SharedLayout{32}.picks());
static_assert(kConfig.ring_bytes >= 32 * kKeysPerThread * 8, "The rings must hold the list");

/// Selects from a row of more than k scores.
class Selection {
 public:
  PW_INLINE Selection(const Problem& problem, const Row& row, const Segment& segment,
                      Cluster& cluster, BlockSums& sums, KeySearch& search, Output& output)
      : problem_(problem),
        row_(row),
        segment_(segment),
        shared_(ptx::shared_base()),
        cluster_(cluster),
        sums_(sums),
        search_(search),
        output_(output) {}

  PW_INLINE void run() {
    if (!kConfig.long_rows || segment_.most_places <= layout().capacity()) {
      from_registers();
      return;
    }
    const Stream stream(segment_.row, shared_ + layout().rings(), threads_of(problem_));
    KeyCut crowded{};
    if (from_candidates(stream, crowded)) return;
    Located located = kConfig.clustered ? locate_in_band(stream) : Located{};
    if (located.cut.count == 0) located = locate_in_row(stream, crowded);
    write_from_row(stream, located);
  }

 private:
  static constexpr int kAttempts = 2;

  /// What the lists of all the blocks have.
  struct Listed {
    int count;
    int longest;
    u32 highest;  ///< A close upper bound of their keys.
  };

  /// A cut, with a count of 0 if none was found. A cluster also needs this thread's scores that are
  /// above it, and that are in it or above.
  struct Located {
    KeyCut cut;
    u32 above;
    u32 reached;
  };

  [[nodiscard]] PW_INLINE SharedLayout layout() const { return {threads_of(problem_)}; }

  /// One segment may have most of them, so a cluster aims at more than one list holds only for a
  /// large k, or a row so long that its sample says little.
  [[nodiscard]] PW_INLINE int most_candidates() const {
    const int one = layout().capacity();
    if (cluster_.size() == 1) return one;
    return clamp(greater(4 * problem_.k, row_.length() / 128), one, cluster_.size() * one);
  }

  /// Passes over the earlier segments, given this thread's keys above the cut, and from it up.
  PW_INLINE void skip_to_segment(Picker& picker, u32 above, u32 reached) {
    const auto letters = cluster_.exchange_sums({{above, reached - above, 0, 0}});
    const Letter earlier = Cluster::sums_of(letters, cluster_.rank());
    output_.skip(picker.skip(static_cast<int>(earlier.at[0]), static_cast<int>(earlier.at[1])));
  }

  PW_INLINE Listed combine_lists(int count, u32 lowest, u32 highest) {
    if (cluster_.size() == 1) return {count, count, highest};
    // The reductions are signed, so they take half the distance from `lowest`.
    const auto letters =
        cluster_.exchange({{static_cast<u32>(count), (highest - lowest) >> 1, 0, 0}});
    const Letter list =
        lane_index() < cluster_.size() ? letters[lane_index() * kClusterBlockWarps] : Letter{};
    const u32 reach = ptx::max_of_lanes(static_cast<int>(list.at[1]));
    return {ptx::sum_of_lanes(static_cast<int>(list.at[0])),
            ptx::max_of_lanes(static_cast<int>(list.at[0])), lowest + (2 * reach) + 1};
  }

  /// Picks from keys that are all from `low` to `high`.
  template <class PlaceOf>
  PW_INLINE void from_keys(const HeldKeys& held, u32 low, u32 high, PlaceOf place_of_entry) {
    const KeyCut cut = search_.find(cluster_, held, low, high, problem_.k);
    Picker picker(cut, problem_.higher_ties);
    if (cluster_.size() > 1) {
      const auto [above, reached] = Picker::marks_of(held, cut);
      skip_to_segment(picker, ptx::count_bits(above), ptx::count_bits(reached));
    }
    const SharedArray<u16> entries{shared_ + layout().picks()};
    const int count = picker.list(held, sums_, entries);
    output_.append(count, [&](int i) { return place_of_entry(entries[i]); });
  }

  PW_INLINE void from_registers() {
    // Mail may arrive in the memory of the picks.
    const int buffer = kConfig.clustered ? layout().rings() : layout().picks();
    const HeldKeys held = HeldKeys::of_row(segment_.row, shared_ + buffer, threads_of(problem_));
    from_keys(held, kNanKey, Key::kHighest, [](int entry) { return entry; });
  }

  /// Returns false, having written nothing, if the candidates are too few or too many. If a crowded
  /// key may make up for too few, it sets `crowded`, but for its count.
  PW_INLINE bool from_candidates(const Stream& stream, KeyCut& crowded) {
    if (!Candidates::can_list(segment_.most_places, layout())) return false;
    const int k = problem_.k;
    const Candidates candidates(shared_, layout());
    Sample sample(row_, k, most_candidates(), shared_, layout());
    PW_NO_UNROLL
    for (int attempt = 0; attempt < kAttempts && sample.is_promising(); ++attempt) {
      sample.start(row_);
      stream.start();
      candidates.clear();
      const Threshold threshold = sample.threshold(search_);
      const float least = Row::number(Key::bits(threshold.key));
      const int own =
          candidates.collect(stream, [&](const Run& run) { return run.at_least(least); });
      const bool may_serve = own <= layout().capacity() && (own >= k || cluster_.size() > 1);
      const u32 highest =
          may_serve ? candidates.put_in_order(own, threshold.key, sums_) : threshold.key;
      const auto [count, longest, highest_of_all] = combine_lists(own, threshold.key, highest);
      if (count >= k && longest <= layout().capacity()) {
        const HeldKeys held = HeldKeys::of_list(candidates.keys(), own, threads_of(problem_));
        from_keys(held, threshold.key, highest_of_all,
                  [&](int entry) { return candidates.places()[entry]; });
        return true;
      }
      if (count < k && threshold.crowded_key != kNoKey) {
        crowded = {threshold.crowded_key, threshold.crowded_key, k - count, 0};
        return false;
      }
      sample.correct(threshold, count, k);
      ptx::sync_block();  // Every thread has read the count before it is cleared.
    }
    return false;
  }

  /// Of this thread's scores.
  static PW_INLINE u32 count_reaching(const Stream& stream, u32 key) {
    u32 count = 0;
    stream.start();
    stream.finish([&](const Run& run) { count += ptx::count_bits(run.reaching(key)); });
    return count;
  }

  PW_INLINE int sum_of_threads(u32 count) {
    if (cluster_.size() == 1) return sums_.scan(static_cast<int>(count)).total;
    return static_cast<int>(
        Cluster::sums_of(cluster_.exchange_sums({{count, 0, 0, 0}}), cluster_.size()).at[0]);
  }

  PW_INLINE Located locate_in_band(const Stream& stream) {
    if (!Candidates::can_list(segment_.most_places, layout())) return {};
    const Sample sample(row_, problem_.k, most_candidates(), shared_, layout());
    if (sample.is_promising() || !sample.has_promising_band()) return {};
    const Candidates candidates(shared_, layout());
    sample.start(row_);
    stream.start();
    candidates.clear();
    const Band band = sample.band(search_);
    u32 higher = 0;
    const int own = candidates.collect(stream, [&](const Run& run) {
      const u32 above = run.reaching(band.high + 1);
      higher += ptx::count_bits(above);
      return run.reaching(band.low) & ~above;
    });
    const int take = problem_.k - sum_of_threads(higher);
    const Listed listed = combine_lists(own, band.low, band.high);
    if (take <= 0 || take > listed.count || listed.longest > layout().capacity()) return {};
    Located located{search_.find(cluster_, candidates, band.low, band.high, take), higher, higher};
    if (cluster_.size() > 1) {
      candidates.for_each_key(band.low, band.high, [&](u32 key) {
        located.above += key > located.cut.high ? 1 : 0;
        located.reached += key >= located.cut.low ? 1 : 0;
      });
    }
    return located;
  }

  /// `cut` is that of a crowded key, or zero.
  PW_INLINE Located locate_in_row(const Stream& stream, KeyCut cut) {
    if (cut.low != kNoKey)
      cut.count = sum_of_threads(count_reaching(stream, cut.low)) - (problem_.k - cut.take);
    if (cut.low == kNoKey || cut.count < cut.take) {
      cut = search_.find(cluster_, stream, kNanKey, Key::kHighest, problem_.k);
    }
    Located located{cut, 0, 0};
    if (cluster_.size() > 1) {
      stream.start();
      stream.finish([&](const Run& run) {
        located.above += ptx::count_bits(run.reaching(cut.high + 1));
        located.reached += ptx::count_bits(run.reaching(cut.low));
      });
    }
    return located;
  }

  PW_INLINE void write_from_row(const Stream& stream, const Located& located) {
    stream.start();
    Picker picker(located.cut, problem_.higher_ties);
    if (cluster_.size() > 1) skip_to_segment(picker, located.above, located.reached);
    const SharedArray<u16> entries{shared_ + layout().candidates()};
    stream.finish(
        [&](const Run& run) {
          const int first = run.place - (ptx::thread_index() * kRunPlaces);
          output_.append(picker.list(run, sums_, entries),
                         [&](int i) { return first + entries[i]; });
        },
        /*in_step=*/true);
  }

  const Problem& problem_;
  Row row_;
  Segment segment_;
  ptx::SharedAddress shared_;
  Cluster& cluster_;
  BlockSums& sums_;
  KeySearch& search_;
  Output& output_;
};

// Short rows are bound as if they had larger blocks. That leaves each thread 48 registers, and an
// SM room for 40 warps, so that a row just over a power of two does not lose it a block.
PW_KERNEL(top_k, kConfig.long_rows ? kMaxThreads : 640, kConfig.long_rows ? 1 : 2, Problem) {
  const ptx::SharedAddress shared = ptx::shared_base();
  BlockSums sums(shared + SharedLayout::kSums, threads_of(args));
  KeySearch search(shared + SharedLayout::kSearch, sums);
  Cluster cluster =
      Cluster::assemble(1 << cluster_shift_of(args), shared + SharedLayout::kMailBarriers,
                        shared + SharedLayout{kMaxThreads}.picks());
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const int index = row_index(args);
  const RowTransform transform = args.transform_of(index, LoadGlobal{});
  const RowSpan span = args.span_of(index, LoadGlobal{});
  if (span.was_cut && ptx::thread_index() == 0) report(args, attn::kBadKvLength);
  const Row row =
      Row::at(args.scores.row<const u8>(index) + (i64{span.column} * Row::kBytes), span.length);
  if (span.length <= args.k || row.end <= SharedLayout{threads_of(args)}.capacity()) {
    if (cluster.rank() > 0) return;
    cluster.disband();
  }
  const Segment segment = Segment::of(row, cluster);
  Output output(args, segment.row, span.first_pick + segment.scores_before, transform);
  if (span.length > args.k) {
    Selection(args, row, segment, cluster, sums, search, output).run();
  } else {
    output.append(span.length, [&](int i) { return row.first + i; });
    output.pad();
  }
}

}  // namespace pagewarp::topk
