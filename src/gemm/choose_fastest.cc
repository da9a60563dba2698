#include "gemm/choose_fastest.h"

#include <limits>

#include "gemm/choose.h"

namespace pagewarp::gemm {
namespace {

constexpr int kFewTokens = 64;
constexpr int kFewestTokens = 16;
constexpr int kFewSplits = 4;

bool suits(const Shape& shape, const Shape& narrowest, int tokens) {
  const int room = shape.tile_tokens();
  if (tokens <= kFewestTokens) return room == narrowest.tile_tokens();
  return room > kFewestTokens && (tokens > kFewTokens || room <= kFewTokens);
}

/// Calls `visit` with each way to split into 2 to `most` that is worth an estimate.
template <class Visit>
void for_each_split(const Shape& shape, const Estimate& estimate, int most,
                    const DeviceLimits& limits, Visit visit) {
  const int tiles = estimate.tiles();
  const int slots = estimate.slots();
  Splits last;
  const auto offer = [&](int count, int whole_tiles, bool in_cluster) {
    const Splits splits{lesser(count, most), whole_tiles / shape.cluster, in_cluster};
    if (splits.count > 1 && splits != last) visit(last = splits);
  };
  for (const int half_waves : {1, 2, 4, 6}) offer(half_waves * slots / 2 / tiles, 0, false);

  // Clusters must all run at once.
  const int room_bytes = limits.shared_bytes_for(shape.blocks_per_sm) / 2;
  for (int count = 2;
       count <= most && tiles * count <= (count == 2 ? slots : usable_by_large_clusters(slots));
       ++count) {
    if (cluster_can_sum(shape, count, room_bytes)) offer(count, 0, true);
  }

  // The tiles that are left once each SM, or each slot, has as many as any other.
  for (const int even : {limits.sms, slots}) {
    const int rest = tiles % even;
    if (rest == 0 || rest == tiles) continue;
    const int filling = (slots - ((tiles - rest) % slots)) / rest;
    offer(lesser(filling, kFewSplits), tiles - rest, false);
    offer(filling, tiles - rest, false);
    if (slots == limits.sms) break;
  }
}

}  // namespace

Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 std::span<const Timed> tiles) {
  const int most = most_splits(form, sizes);
  Proposal best;
  double best_ns = std::numeric_limits<double>::infinity();
  for (const Timed& tile : tiles) {
    if (!form.grouped && !suits(tile.shape, tiles.back().shape, sizes.tokens)) continue;
    const Estimate estimate(form, sizes, limits, tile);
    if (estimate.least_ns() >= best_ns) continue;
    const auto consider = [&](const Splits& splits) {
      if (const double ns = estimate.ns(splits); ns < best_ns) {
        best = {tile.shape, splits};
        best_ns = ns;
      }
    };
    consider({});
    for_each_split(tile.shape, estimate, most, limits, consider);
  }
  return best;
}

}  // namespace pagewarp::gemm
