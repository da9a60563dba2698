// The shapes of kSparseFp8 and kSparseInt4. A step is one record.
#include <array>

#include "gemm/choose_fastest.h"
#include "gemm/packed.h"
#include "gemm/sparse.h"

namespace pagewarp::gemm {
namespace {

constexpr std::array kFp8Tiles{
    Timed{two_an_sm(tile_of(2, 1, 16, 1)), 395},
    Timed{two_an_sm(tile_of(1, 1, 32, 1)), 222},
    Timed{two_an_sm(tile_of(2, 1, 32, 1)), 312},
    Timed{two_an_sm(tile_of(1, 1, 64, 1)), 314},
    Timed{tile_of(2, 1, 96, 1), 254},
    Timed{tile_of(2, 1, 144, 1), 272},
    Timed{tile_of(2, 1, 192, 1), 301},
    Timed{tile_of(2, 2, 96, 1), 390},
    Timed{tile_of(2, 2, 128, 1), 471},
    Timed{in_clusters(tile_of(2, 2, 128, 1)), 461},
};

constexpr std::array kInt4Tiles{
    Timed{two_an_sm(tile_of(2, 1, 16, 2)), 340},
    Timed{two_an_sm(tile_of(1, 1, 32, 2)), 234},
    Timed{two_an_sm(tile_of(2, 1, 32, 2)), 315},
    Timed{two_an_sm(tile_of(1, 1, 64, 2)), 273},
    Timed{tile_of(2, 1, 64, 2), 332},
    Timed{tile_of(2, 1, 96, 2), 408},
    Timed{tile_of(2, 1, 144, 2), 443},
    Timed{tile_of(2, 1, 192, 2), 523},
    Timed{tile_of(3, 1, 144, 2), 570},
    Timed{tile_of(3, 1, 192, 2), 683},
    Timed{in_clusters(tile_of(3, 1, 192, 2)), 700},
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
