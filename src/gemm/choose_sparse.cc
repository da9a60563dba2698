// The shapes of kSparseFp8 and kSparseInt4. A step is one record.
#include <array>

#include "gemm/choose_fastest.h"
#include "gemm/packed.h"
#include "gemm/sparse.h"

namespace pagewarp::gemm {
namespace {

constexpr std::array kFp8Tiles{
    Timed{in_clusters(tile_of(2, 2, 128, 1)), 486},
    Timed{tile_of(2, 2, 128, 1), 538},
    Timed{tile_of(2, 1, 192, 1), 356},
    Timed{tile_of(2, 1, 144, 1), 328},
    Timed{tile_of(2, 1, 96, 1), 293},
    Timed{two_an_sm(tile_of(1, 1, 64, 1)), 288, 372},
    Timed{two_an_sm(tile_of(1, 1, 32, 1)), 238, 319},
};

constexpr std::array kInt4Tiles{
    Timed{tile_of(3, 1, 192, 2), 720},
    Timed{tile_of(3, 1, 144, 2), 658},
    Timed{tile_of(2, 1, 192, 2), 591},
    Timed{tile_of(2, 1, 144, 2), 461},
    Timed{tile_of(2, 1, 96, 2), 400},
    Timed{tile_of(2, 1, 64, 2), 366},
    Timed{two_an_sm(tile_of(1, 1, 64, 2)), 242, 440},
    Timed{two_an_sm(tile_of(2, 1, 32, 2)), 370, 517},
    Timed{two_an_sm(tile_of(1, 1, 32, 2)), 241, 379},
    Timed{two_an_sm(tile_of(2, 1, 16, 2)), 360, 510},
};

}  // namespace

Proposal propose_sparse_hopper(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  return form.weights == Weights::kSparseFp8 ? fastest(form, sizes, limits, kFp8Tiles)
                                             : fastest(form, sizes, limits, kInt4Tiles);
}

Proposal propose_sparse_portable(const Form& form, const Sizes& sizes, const DeviceLimits& limits) {
  Proposal proposal = propose_packed_portable(form, sizes, limits);
  proposal.shape.panels = operand_bytes(form.type);
  return proposal;
}

}  // namespace pagewarp::gemm
