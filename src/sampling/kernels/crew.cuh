// The blocks of one draw, which all make the same choices. If they are a cluster, they all get each
// sum that they share. If not, only the last to add its part goes on, so none waits for another.
#pragma once

#include "device/cluster_mail.cuh"
#include "sampling/kernels/row.cuh"
#include "sampling/kernels/team.cuh"

namespace pagewarp::sampling {

class Crew {
 public:
  explicit PW_INLINE Crew(const Problem& problem) : problem_(problem) {}

  [[nodiscard]] PW_INLINE int size() const { return 1 << problem_.crew_shift; }
  [[nodiscard]] PW_INLINE int draw() const { return ptx::block_index() >> problem_.crew_shift; }
  [[nodiscard]] PW_INLINE int member() const { return ptx::block_index() & (size() - 1); }

  /// Whether this block is in the cluster that goes on if the crew shares no sum.
  [[nodiscard]] PW_INLINE bool leads() const { return member() < problem_.cluster; }

  /// Adds up the values of all the crew's threads. Returns whether this block has the sums.
  PW_INLINE bool sum(Team& team, Cluster& cluster, u32 (&values)[kTries]) const {
    if (cluster.size() > 1) {
      const Letter own{{values[0], values[1], values[2], values[3]}};
      const Letter sums = Cluster::sums_of(cluster.exchange_sums(own), cluster.size());
      PW_UNROLL
      for (int i = 0; i < kTries; ++i) values[i] = sums.at[i];
      return true;
    }
    team.sum(values);
    if (size() == 1) return true;
    Tally* tally = problem_.tallies + draw();
    u32 arrivals[1] = {};
    if (ptx::thread_index() == 0) {
      Part part;
      PW_UNROLL
      for (int i = 0; i < kTries; ++i) part.at[i] = ptx::float_from_bits(values[i]);
      ptx::store_global(tally->parts + member(), part);
      arrivals[0] = ptx::count_arrival(&tally->arrivals, size() - 1) + 1;
    }
    team.max(arrivals);
    if (static_cast<int>(arrivals[0]) < size()) return false;
    const Part part =
        lane_index() < size() ? ptx::load_global_fresh(tally->parts + lane_index()) : Part{};
    PW_UNROLL
    for (int i = 0; i < kTries; ++i) {
      values[i] = ptx::sum_of_lanes(static_cast<int>(ptx::bits_of(part.at[i])));
    }
    return true;
  }

 private:
  using Part = Vector<float, kTries>;

  const Problem& problem_;
};

}  // namespace pagewarp::sampling
