// The few likeliest tokens of a row, one for each thread, ranked by score and by column.
#pragma once

#include "sampling/kernels/chunks.cuh"

namespace pagewarp::sampling {

/// Every thread calls each member.
class Candidates {
 public:
  explicit PW_INLINE Candidates(Chunks& chunks) : chunks_(chunks) {}

  /// Comes first. Takes the tokens from `least` up, or returns false if they are too many. Either
  /// way it selects their chunks.
  PW_INLINE bool gather(float least) {
    const auto counter = shared_at<int>(RowMemory::kCandidateCount);
    if (ptx::thread_index() == 0) counter.set(0, 0);
    if (!are_likely_few(chunks_.select(least), chunks_.count())) return false;
    chunks_.pass([&](int column, const Four& scores) {
      int own = 0;
      for (const float score : scores.at) own += score >= least ? 1 : 0;
      if (own == 0) return;
      int place = ptx::atomic_add_shared(counter.address(0), own);
      PW_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (scores.at[i] < least || place >= kMaxCandidates) continue;
        unordered().set(place++, {column + i, scores.at[i]});
      }
    });
    ptx::sync_block();
    count_ = counter[0];
    if (count_ > kMaxCandidates) return false;
    rank();
    return true;
  }

  /// The least score that top-k and top-p keep.
  PW_INLINE float cut(const RowFilters& filters) {
    const int k = filters.top_k > 0 ? lesser(filters.top_k, count_) : count_;
    const float kth = by_score()[k - 1];
    if (filters.top_p >= 1) return kth;
    const float score = has_own() ? by_score()[ptx::thread_index()] : minus_infinity();
    const auto mass = chunks_.team().scan(mass_from(kth, score));
    const float limit = filters.top_p * (filters.joint ? chunks_.total() : weight_of(mass.total));
    const bool stays = score >= kth && (ptx::thread_index() == 0 || weight_of(mass.before) < limit);
    u32 inverted[1] = {stays ? ~key_of(score) : 0};
    chunks_.team().max(inverted);
    return score_of_key(~inverted[0]);
  }

  /// The weight of the tokens from `cut` up.
  PW_INLINE float total(float cut) {
    return weight_of(chunks_.team().scan(mass_from(cut, own().score)).total);
  }

  /// Picks among those tokens. One thread calls `take(token)`.
  template <class Take>
  PW_INLINE void pick(float cut, u64 fraction, Take take) {
    const Token token = own();
    const u64 own_mass = mass_from(cut, token.score);
    const auto mass = chunks_.team().scan(own_mass);
    if (share_of(fraction, mass.total) - mass.before < own_mass) take(token);
  }

 private:
  /// The more of a row's chunks are selected, the more tokens each is likely to have.
  static PW_INLINE bool are_likely_few(int selected, int chunks) {
    if (selected == chunks) return chunks * kChunk <= kMaxCandidates;
    return 5 * selected * chunks <= kLikelyCandidates * ((5 * chunks) - (3 * selected));
  }

  static PW_INLINE SharedArray<Token> unordered() {
    return shared_at<Token>(RowMemory::kBinsOrCandidates);
  }
  static PW_INLINE SharedArray<Token> by_column() { return {unordered().address(kMaxCandidates)}; }
  static PW_INLINE SharedArray<float> by_score() { return {by_column().address(kMaxCandidates)}; }

  [[nodiscard]] PW_INLINE bool has_own() const { return ptx::thread_index() < count_; }
  [[nodiscard]] PW_INLINE Token own() const {
    return has_own() ? by_column()[ptx::thread_index()] : Token{0, minus_infinity()};
  }
  [[nodiscard]] PW_INLINE u64 mass_from(float cut, float score) const {
    return score >= cut ? mass_of(chunks_.weights().of(score)) : 0;
  }

  /// As many adjacent lanes as can be spared count the tokens that come before one.
  PW_INLINE void rank() const {
    const int shift =
        lesser(ptx::leading_zeros(count_ - 1) - ptx::leading_zeros(kRowThreads - 1), 5);
    const int place = ptx::thread_index() >> shift;
    const int part = ptx::thread_index() - (place << shift);
    const Token token = unordered()[lesser(place, count_ - 1)];
    int ranks = 0;  // By score in the upper half, by column in the lower.
    for (int i = place < count_ ? part : count_; i < count_; i += 1 << shift) {
      const Token other = unordered()[i];
      const bool earlier = other.column < token.column;
      const bool likelier = earlier ? other.score >= token.score : other.score > token.score;
      ranks += (likelier ? 1 << 16 : 0) + (earlier ? 1 : 0);
    }
    PW_NO_UNROLL
    for (int mask = 1; mask < 1 << shift; mask *= 2) ranks += ptx::shuffle_xor(ranks, mask);
    if (part == 0 && place < count_) {
      by_score().set(ranks >> 16, token.score);
      by_column().set(ranks & 0xFFFF, token);
    }
    ptx::sync_block();
  }

  Chunks& chunks_;
  int count_ = 0;
};

}  // namespace pagewarp::sampling
