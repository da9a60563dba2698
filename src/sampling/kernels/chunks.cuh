// A row as its block sees it: the summary of each chunk, and passes over the chunks that matter.
#pragma once

#include "device/block_sums.cuh"
#include "device/each_bit.cuh"
#include "device/lane_reduce.cuh"
#include "sampling/kernels/row.cuh"
#include "sampling/kernels/team.cuh"

namespace pagewarp::sampling {

struct alignas(8) Token {
  int column;
  float score;
};

/// Adjacent ones of the selected chunks.
struct Run {
  int start;
  int end;
};

/// A lane's part of the chunks that its warp reads at once.
struct Batch {
  int columns[kPassLoads];
  Four fours[kPassLoads];
  float bounds[kPassLoads];  ///< NaN for a four that does not exist.

  [[nodiscard]] PW_INLINE float score(int i) const { return fours[i / 4].at[i % 4]; }
  [[nodiscard]] PW_INLINE bool passes(int i) const { return score(i) >= bounds[i / 4]; }
};

/// Every thread calls each member that is not a getter. A thread owns a run of adjacent chunks.
class Chunks {
 public:
  PW_INLINE Chunks(const Problem& problem, int row, Team& team)
      : row_(problem, row),
        team_(team),
        problem_(problem),
        first_(ptx::thread_index() * ceil_div(problem.chunks, kRowThreads)),
        end_(lesser(first_ + ceil_div(problem.chunks, kRowThreads), problem.chunks)),
        summaries_(problem.summaries + (i64{row} * problem.chunks)) {}

  /// Comes first, once the survey has ended. Returns whether the row is valid; if not, only
  /// `first_top` may follow.
  PW_INLINE bool weigh(float scale) {
    u32 most[3] = {};  // The largest key, the least that has weight (inverted), and any fault.
    load_own([&](ChunkSummary chunk) {
      most[0] = greater(most[0], key_of(chunk.top));
      if (chunk.top >= kLeastScore) most[1] = greater(most[1], ~key_of(chunk.top));
      if (!(chunk.mass <= kLargestFloat)) most[2] = 1;
    });
    team_.max(most);
    top_ = score_of_key(most[0]);
    if (most[2] != 0 || top_ < (kLogits ? kLeastScore : kLeastNormalFloat)) return false;
    least_top_ = score_of_key(~most[1]);
    scale_ = scale;
    weights_ = Weights(top_, scale);
    PW_NO_UNROLL
    for (int chunk = first_; chunk < end_; ++chunk) {
      const float mass = weights_.of(ChunkSummary{tops()[chunk], masses()[chunk]});
      masses().set(chunk, mass);
      own_mass_ += mass_of(mass);
    }
    mass_ = team_.scan(own_mass_);
    return true;
  }

  [[nodiscard]] PW_INLINE Team& team() const { return team_; }
  [[nodiscard]] PW_INLINE const Row& row() const { return row_; }
  [[nodiscard]] PW_INLINE const Weights& weights() const { return weights_; }
  [[nodiscard]] PW_INLINE int columns() const { return row_.columns(); }
  [[nodiscard]] PW_INLINE int count() const { return problem_.chunks; }
  [[nodiscard]] static PW_INLINE int selected() { return selected_count()[0]; }
  [[nodiscard]] PW_INLINE float top() const { return top_; }
  /// Among the chunks that have a token to draw.
  [[nodiscard]] PW_INLINE float least_top() const { return least_top_; }
  [[nodiscard]] PW_INLINE float total() const { return weight_of(mass_.total); }

  [[nodiscard]] PW_INLINE u64 mass_from(float cut, float score) const {
    return mass_of(score >= cut ? weights_.of(score) : 0);
  }

  /// Calls `visit(top, mass)`.
  template <class Visit>
  PW_INLINE void for_each_own(Visit visit) const {
    PW_NO_UNROLL
    for (int chunk = first_; chunk < end_; ++chunk) visit(tops()[chunk], masses()[chunk]);
  }

  /// Limits passes to the chunks that have a score of at least `least`, and returns their number.
  PW_INLINE int select(float least) {
    u32 own = 0;  // Bit i is for the chunk that is i before `end_ - 1`.
    for_each_own([&](float top, float /*mass*/) { own = (2 * own) + (top >= least ? 1 : 0); });
    auto [place, count] = brief_sums().scan(ptx::count_bits(own));
    for_each_bit(own, [&](int i) { selection().set(place++, static_cast<u16>(end_ - 1 - i)); });
    if (ptx::thread_index() == 0) selected_count().set(0, count);
    ptx::sync_block();
    return count;
  }

  /// Undoes `select`, even if the summaries are lost.
  PW_INLINE void select_all() const {
    ptx::sync_block();
    PW_NO_UNROLL
    for (int chunk = ptx::thread_index(); chunk < count(); chunk += kRowThreads) {
      selection().set(chunk, static_cast<u16>(chunk));
    }
    if (ptx::thread_index() == 0) selected_count().set(0, count());
    ptx::sync_block();
  }

  /// The selected chunks of one of the warps of a cluster: whole batches, but for the last.
  static PW_INLINE Run run_of(int warp, const Cluster& cluster) {
    const int shift = 31 - ptx::leading_zeros(cluster.warps());
    const int each = round_up((selected() + cluster.warps() - 1) >> shift, kPassLoads);
    return {warp * each, lesser((warp + 1) * each, selected())};
  }

  /// A warp reads the first kPassLoads chunks of a run, for the scores from `least` up.
  [[nodiscard]] PW_INLINE Batch read_start(Run run, float least) const {
    Batch batch;
    PW_UNROLL
    for (int i = 0; i < kPassLoads; ++i)
      batch.columns[i] = selected_column(lesser(run.start + i, run.end - 1));
    row_.load<false>(batch.columns, batch.fours);
    PW_UNROLL
    for (int i = 0; i < kPassLoads; ++i) {
      const bool exists = run.start + i < run.end && batch.columns[i] < row_.columns();
      batch.bounds[i] = exists ? least : not_a_number();
    }
    return batch;
  }

  /// Calls `visit(column, scores)` for the fours of the selected chunks in one of every `blocks`
  /// batches, and `end_batch()` after each. What a batch holds does not depend on `blocks`.
  template <class Visit, class EndBatch>
  PW_INLINE void share_pass(int block, int blocks, Visit visit, EndBatch end_batch) const {
    const int end = selected();
    const int step = blocks * kBatchChunks;
    PW_NO_UNROLL
    for (int first = (block * kBatchChunks) + warp_index(); first < end; first += step) {
      int columns[kPassLoads];
      PW_UNROLL
      for (int i = 0; i < kPassLoads; ++i)
        columns[i] = selected_column(lesser(first + (i * kRowWarps), end - 1));
      Four scores[kPassLoads];
      row_.load<false>(columns, scores);
      PW_UNROLL
      for (int i = 0; i < kPassLoads; ++i) {
        if (first + (i * kRowWarps) < end && columns[i] < row_.columns())
          visit(columns[i], scores[i]);
      }
      end_batch();
    }
  }

  /// This lane's first column in the selected chunk of that number.
  [[nodiscard]] PW_INLINE int selected_column(int number) const {
    return own_column(selection()[number]);
  }

  /// Picks a token for the `fraction` of each of the first kCount lanes.
  template <int kCount>
  PW_INLINE SharedArray<Token> pick(u64 fraction) {
    const auto chunk_picks = shared_at<ChunkPick>(RowMemory::kChunkPicks);
    const auto picks = shared_at<Token>(RowMemory::kPicks);
    const u64 own_target = share_of(fraction, mass_.total);
    PW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u64 target = ptx::shuffle(own_target, i) - mass_.before;
      if (target < own_mass_) chunk_picks.set(i, own_chunk_at(target));
    }
    ptx::sync_block();
    const int warp = warp_index();
    if (warp < kCount) pick_in_chunk(chunk_picks[warp], picks.address(warp));
    ptx::sync_block();
    return picks;
  }

  /// The first column that holds the largest number, or else 0.
  PW_INLINE int first_top() {
    select(top_);
    const int column = own_column(selection()[0]);
    const Four scores = row_.load(column);
    int first = kMaxVocabulary;
    PW_UNROLL
    for (int i = 3; i >= 0; --i) first = scores.at[i] == top_ ? column + i : first;
    first = ptx::min_of_lanes(first);
    return first < row_.columns() && top_ >= kLeastScore ? first : 0;
  }

 private:
  struct alignas(8) ChunkPick {
    int chunk;
    float fraction;  ///< Of the chunk's mass.
  };

  [[nodiscard]] static PW_INLINE SharedArray<float> tops() {
    return shared_at<float>(RowMemory::kTopsOrLists);
  }
  [[nodiscard]] PW_INLINE SharedArray<float> masses() const {
    return shared_at<float>(problem_.memory.masses);
  }
  [[nodiscard]] PW_INLINE SharedArray<u16> selection() const {
    return shared_at<u16>(problem_.memory.selection);
  }
  static PW_INLINE SharedArray<int> selected_count() {
    return shared_at<int>(RowMemory::kSelectedCount);
  }
  static PW_INLINE int own_column(int chunk) { return (chunk * kChunk) + (4 * lane_index()); }

  /// Copies the summaries to shared memory. It may call `visit(summary)` twice for a chunk.
  template <class Visit>
  PW_INLINE void load_own(Visit visit) const {
    constexpr int kBatch = 3;
    PW_NO_UNROLL
    for (int chunk = first_; chunk < end_; chunk += kBatch) {
      ChunkSummary batch[kBatch];
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = ptx::load_global(summaries_ + lesser(chunk + i, end_ - 1));
      }
      PW_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        tops().set(lesser(chunk + i, end_ - 1), batch[i].top);
        masses().set(lesser(chunk + i, end_ - 1), batch[i].mass);
        visit(batch[i]);
      }
    }
  }

  [[nodiscard]] PW_INLINE ChunkPick own_chunk_at(u64 target) const {
    int chunk = first_;
    PW_NO_UNROLL
    for (; target >= mass_of(masses()[chunk]); ++chunk) target -= mass_of(masses()[chunk]);
    return {chunk, weight_of(target) * ptx::reciprocal(masses()[chunk])};
  }

  /// The chunk's top has weight, so the total is positive and exactly one token is picked.
  PW_INLINE void pick_in_chunk(ChunkPick pick, ptx::SharedAddress result) const {
    constexpr float kPartsOfTop = 0x1.FCp23F;  // So that a chunk's sum fits in an int.
    const int column = own_column(pick.chunk);
    const Four scores = row_.load(column);
    const Weights weights(tops()[pick.chunk], scale_);
    int parts[4];
    int own = 0;
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      parts[i] = static_cast<int>(ptx::fma(weights.of(scores.at[i]), kPartsOfTop, 0.5F));
      own += parts[i];
    }
    const int through = sum_through_lane(own);
    const int total = ptx::shuffle(through, 31);
    int target = lesser(static_cast<int>(pick.fraction * static_cast<float>(total)), total - 1);
    target -= through - own;
    PW_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (target >= 0 && target < parts[i]) {
        ptx::store_shared(result, Token{column + i, scores.at[i]});
      }
      target -= parts[i];
    }
  }

  Row row_;
  Team& team_;
  const Problem& problem_;
  int first_;
  int end_;
  const ChunkSummary* summaries_;
  float top_ = 0;
  float least_top_ = 0;
  float scale_ = 0;
  Weights weights_{};
  u64 own_mass_ = 0;
  Prefix<u64> mass_{};
};

}  // namespace pagewarp::sampling
