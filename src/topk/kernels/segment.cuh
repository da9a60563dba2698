// How the blocks of a cluster divide a row.
#pragma once

#include "device/cluster_mail.cuh"
#include "device/ptx/math.cuh"
#include "device/row_stream.cuh"
#include "device/types.h"
#include "topk/kernels/types.cuh"

namespace pagewarp::topk {

/// A block's part of a row. They follow in the order of the ranks, and the last may be empty.
struct Segment {
  Row row;
  int scores_before;
  int most_places;  ///< Of any segment of the row.

  static PW_INLINE Segment of(const Row& whole, const Cluster& cluster) {
    if (cluster.size() == 1) return {whole, 0, whole.end};
    const int shift = 31 - ptx::leading_zeros(cluster.size());
    const int places = round_up(((whole.end - 1) >> shift) + 1, kChunkPlaces);
    const int start = cluster.rank() * places;
    const int first = cluster.rank() == 0 ? whole.first : 0;
    return {{whole.address(start), first, clamp(whole.end - start, 0, places)},
            start + first - whole.first,
            places};
  }
};

}  // namespace pagewarp::topk
