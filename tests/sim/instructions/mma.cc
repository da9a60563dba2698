// ldmatrix and mma.sync.
#include <cstring>

#include "instructions/fragments.h"
#include "machine/block.h"

namespace pagewarp::sim {
namespace {

struct MatrixLoad {
  const u8* row;
  u32* out;
};

void spread_matrices(Lanes<MatrixLoad> lanes, bool transposed) {
  u16 rows[kLanes][8];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(rows[lane], lanes[lane].row, kChunkBytes);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int quad = lane / 4;
    const int pair = 2 * (lane % 4);
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto* m = &rows[8 * matrix];
      lanes[lane].out[matrix] = transposed ? m[pair][quad] | u32{m[pair + 1][quad]} << 16
                                           : m[quad][pair] | u32{m[quad][pair + 1]} << 16;
    }
  }
}

struct Product {
  float* d;
  const u32* a;
  u32 b[2];
};

PAGEWARP_SIM_VECTORISED void multiply(Lanes<Product> lanes, UnitReader values) {
  QuadRows a[8];
  Float8 b[kDepth];
  for (int lane = 0; lane < kLanes; ++lane) {
    a[lane / 4].unpack(lanes[lane].a, lane % 4, values);
    for (int r = 0; r < 2; ++r) {
      const int k = 8 * r + 2 * (lane % 4);
      b[k][lane / 4] = values[lanes[lane].b[r] & 0xFFFF];
      b[k + 1][lane / 4] = values[lanes[lane].b[r] >> 16];
    }
  }
  for (int quad = 0; quad < 8; ++quad) {
    Float8 sums[2] = {};
    for (int k = 0; k < kDepth; ++k) {
      sums[0] += a[quad].at[0][k] * b[k];
      sums[1] += a[quad].at[1][k] * b[k];
    }
    for (int place = 0; place < 4; ++place) {
      float* d = lanes[4 * quad + place].d;
      for (int i = 0; i < 4; ++i) d[i] += sums[i / 2][2 * place + i % 2];
    }
  }
}

}  // namespace

void load_matrices(u32* out, u32 row, bool transposed, Site site) {
  Block& block = Block::enter(transposed ? "load_matrices_transposed" : "load_matrices", site);
  MatrixLoad mine{block.shared.at(row, kChunkBytes, kChunkBytes), out};
  block.scheduler.converge(mine,
                           [&](Lanes<MatrixLoad> lanes) { spread_matrices(lanes, transposed); });
}

void mma(Element type, float* d, const u32* a, u32 b0, u32 b1, Site site) {
  Product mine{d, a, {b0, b1}};
  Block::enter("mma", site).scheduler.converge(mine, [&](Lanes<Product> lanes) {
    multiply(lanes, UnitReader(type));
  });
}

}  // namespace pagewarp::sim
