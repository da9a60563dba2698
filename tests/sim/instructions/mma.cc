// ldmatrix and mma.sync.
#include <cstring>

#include "instructions/fragments.h"
#include "instructions/numbers.h"
#include "machine/block.h"

namespace pagewarp::sim {
namespace {

using Word4 = u32 __attribute__((vector_size(16)));
using Word8 = u32 __attribute__((vector_size(32), aligned(32)));
using Float4 = float __attribute__((vector_size(16)));

struct MatrixLoad {
  const u8* row;
  u32* out;
};

void spread_matrices(Lanes<MatrixLoad> lanes) {
  for (int quad = 0; quad < 8; ++quad) {
    Word4 rows[4];  // Row `quad` of each matrix.
    for (int matrix = 0; matrix < 4; ++matrix)
      std::memcpy(&rows[matrix], lanes[(8 * matrix) + quad].row, kChunkBytes);
#pragma GCC unroll 4
    for (int place = 0; place < 4; ++place) {
      const Word4 out{rows[0][place], rows[1][place], rows[2][place], rows[3][place]};
      std::memcpy(lanes[(4 * quad) + place].out, &out, sizeof(out));
    }
  }
}

void spread_transposed_matrices(Lanes<MatrixLoad> lanes) {
  for (int place = 0; place < 4; ++place) {
    Word4 rows[2][4];  // Rows 2 * place and the next, by word, of all four matrices.
    for (int i = 0; i < 2; ++i) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        Word4 row;
        std::memcpy(&row, lanes[(8 * matrix) + (2 * place) + i].row, kChunkBytes);
        for (int word = 0; word < 4; ++word) rows[i][word][matrix] = row[word];
      }
    }
    for (int word = 0; word < 4; ++word) {
      const Word4 even = (rows[0][word] & 0xFFFF) | rows[1][word] << 16;
      const Word4 odd = rows[0][word] >> 16 | (rows[1][word] & 0xFFFF0000);
      std::memcpy(lanes[(8 * word) + place].out, &even, sizeof(even));
      std::memcpy(lanes[(8 * word) + 4 + place].out, &odd, sizeof(odd));
    }
  }
}

struct DenseOperands {
  float* d;
  const u32* a;
  Vector<u32, 2> b;
};

/// The floats in the lower and the upper halves of eight registers.
struct Halves {
  Float8 at[2];

  [[gnu::always_inline]] void unpack(const Word8& pairs, Element type) {
    widen(pairs << 16, type, at[0]);
    widen(pairs & 0xFFFF0000, type, at[1]);
  }

 private:
  [[gnu::always_inline]] static void widen(const Word8& upper_half, Element type, Float8& out) {
    Word8 bits = upper_half;
    if (type == Element::kF16) {
      // No step makes a subnormal float, since some CPUs are very slow with those.
      constexpr u32 kExponentStep = 1U << 23;
      const Word8 fields = (bits & 0x7FFF0000) >> 3;
      const Word8 normal = fields + ((127 - 15) * kExponentStep);
      const Float8 subnormal = reinterpret_cast<Float8>(normal + kExponentStep) - 0x1p-14F;
      const Word8 finite = fields < kExponentStep ? reinterpret_cast<Word8>(subnormal) : normal;
      bits = (bits & 0x80000000) | (fields < 31 * kExponentStep ? finite : fields | 0x7F800000);
    }
    out = reinterpret_cast<Float8>(bits);
  }
};

PAGEWARP_SIM_VECTORISED void multiply(Lanes<DenseOperands> lanes, Element type) {
  Word8 a_pairs[kLanes / 2];  // The registers of two lanes each.
  Word8 b_pairs[kDepth / 2];  // By k / 2, then by column.
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(reinterpret_cast<Word4*>(a_pairs) + lane, lanes[lane].a, sizeof(Word4));
    for (int r = 0; r < 2; ++r) b_pairs[(4 * r) + (lane % 4)][lane / 4] = lanes[lane].b.at[r];
  }
  Halves a[kLanes / 2];
  Halves b[kDepth / 2];
  for (int i = 0; i < kLanes / 2; ++i) a[i].unpack(a_pairs[i], type);
  for (int i = 0; i < kDepth / 2; ++i) b[i].unpack(b_pairs[i], type);

  for (int quad = 0; quad < 8; ++quad) {
    Float8 upper{};
    Float8 lower{};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      const int place = k / 2 % 4;
      const int r = (4 * (place % 2)) + (2 * (k / 8));
      const Float8& registers = a[(2 * quad) + (place / 2)].at[k % 2];
      upper += registers[r] * b[k / 2].at[k % 2];
      lower += registers[r + 1] * b[k / 2].at[k % 2];
    }
#pragma GCC unroll 4
    for (int place = 0; place < 4; ++place) {
      float* target = lanes[(4 * quad) + place].d;
      const int column = 2 * place;
      Float4 d;
      std::memcpy(&d, target, sizeof(d));
      d += Float4{upper[column], upper[column + 1], lower[column], lower[column + 1]};
      std::memcpy(target, &d, sizeof(d));
    }
  }
}

struct IntegerOperands {
  int* d;
  const u32* a;
  Vector<u32, 2> b;
};

PAGEWARP_SIM_VECTORISED void multiply_integers(Lanes<IntegerOperands> lanes) {
  signed char a[16][32];
  signed char b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int quad = lane / 4;
    const int k = 4 * (lane % 4);
    for (int r = 0; r < 4; ++r)
      std::memcpy(&a[quad + (8 * (r % 2))][k + (16 * (r / 2))], &lanes[lane].a[r], 4);
    for (int r = 0; r < 2; ++r) std::memcpy(&b[quad][k + (16 * r)], &lanes[lane].b.at[r], 4);
  }
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      add_wrapping(lanes[sum_lane(row, column)].d[sum_index(row, column)], sum);
    }
  }
}

struct SparseOperands {
  float* d;
  const u32* a;
  const u32* b;
  u32 positions;
};

void multiply_sparse(Lanes<SparseOperands> lanes, Element type, int selector) {
  const NumberReader number(type, false);
  Float8 b[2 * kDepth];
  for (int k = 0; k < 2 * kDepth; ++k) {
    for (int column = 0; column < 8; ++column)
      b[k][column] = number(lanes[(4 * column) + (k / 2 % 4)].b[k / 8] >> (16 * (k % 2)), 0);
  }
  const auto registers_of = [&](int lane) { return lanes[lane].a; };
  const auto positions_of = [&](int lane) { return lanes[lane].positions; };
  for (int row = 0; row < 16; ++row) {
    Float8 sums{};
    for (int k = 0; k < kDepth; ++k) {
      sums += number(unit_in_registers(registers_of, row, k), 0) *
              b[column_of_survivor(positions_of, 1, selector, row, k)];
    }
    for (int column = 0; column < 8; ++column)
      lanes[sum_lane(row, column)].d[sum_index(row, column)] += sums[column];
  }
}

}  // namespace

void load_matrices(u32* out, u32 row, bool transposed, Site site) {
  Block& block = Block::enter(transposed ? "load_matrices_transposed" : "load_matrices", site);
  MatrixLoad mine{block.shared.at(row, kChunkBytes, kChunkBytes), out};
  block.scheduler.converge(mine, transposed ? spread_transposed_matrices : spread_matrices);
}

void store_matrices(u32 row, const u32* in, bool transposed, Site site) {
  Block& block = Block::enter(transposed ? "store_matrices_transposed" : "store_matrices", site,
                              Needs::kSm90OrLater);
  struct Operands {
    u32 row;
    const u32* in;
  } mine{row, in};
  block.shared.at(row, kChunkBytes, kChunkBytes);
  block.scheduler.converge(mine, [&](Lanes<Operands> lanes) {
    const int first_thread = block.thread().warp() * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) {
      Vector<u16, 8> units{};
      for (int i = 0; i < 8; ++i) {
        const int quad = transposed ? i : lane % 8;
        const int column = transposed ? lane % 8 : i;
        units.at[i] =
            static_cast<u16>(lanes[(4 * quad) + (column / 2)].in[lane / 8] >> (16 * (column % 2)));
      }
      block.shared.store(lanes[lane].row, &units, kChunkBytes, kChunkBytes, first_thread + lane);
    }
  });
}

void mma(Element type, float* d, const u32* a, Vector<u32, 2> b, Site site) {
  DenseOperands mine{d, a, b};
  Block::enter("mma", site).scheduler.converge(mine, [&](Lanes<DenseOperands> lanes) {
    multiply(lanes, type);
  });
}

void mma_int8(int* d, const u32* a, Vector<u32, 2> b, Site site) {
  IntegerOperands mine{d, a, b};
  Block::enter("mma_int8", site).scheduler.converge(mine, [](Lanes<IntegerOperands> lanes) {
    multiply_integers(lanes);
  });
}

void mma_sparse(Element type, int selector, float* d, const u32* a, const u32* b, u32 positions,
                Site site) {
  SparseOperands mine{d, a, b, positions};
  Block::enter("mma_sparse", site).scheduler.converge(mine, [&](Lanes<SparseOperands> lanes) {
    multiply_sparse(lanes, type, selector);
  });
}

}  // namespace pagewarp::sim
