#include "instructions/wgmma.h"

#include <algorithm>
#include <cstring>

#include "instructions/fragments.h"
#include "instructions/numbers.h"
#include "machine/block.h"

namespace pagewarp::sim {
namespace {

constexpr int kRows = 64;
constexpr int kMaxColumns = 256;
constexpr int kQuads = kWarpgroupThreads / 4;

// Eight accumulator registers in a row hold a slab of 16 columns: for the lane at place p, columns
// 2p and 2p + 1 of the quad's upper row, those of its lower row, and the same again 8 columns on.
// B is laid out to match, so that the sums are made in the registers' own order.
constexpr int kSlabColumns = 16;

struct SpreadB {
  Float8 at[4][kMaxColumns / kSlabColumns][kDepth];  ///< By place, slab and k.
};

PAGEWARP_SIM_VECTORISED void spread_b(const WgmmaProduct& product, UnitReader values, SpreadB& b) {
  for (int slab = 0; slab < product.form.n / kSlabColumns; ++slab) {
    for (int place = 0; place < 4; ++place) {
      const int n = slab * kSlabColumns + 2 * place;
      for (int k = 0; k < kDepth; ++k) {
        const float b0 = values[product.b.at(n, k)];
        const float b1 = values[product.b.at(n + 1, k)];
        const float b8 = values[product.b.at(n + 8, k)];
        const float b9 = values[product.b.at(n + 9, k)];
        b.at[place][slab][k] = Float8{b0, b1, b0, b1, b8, b9, b8, b9};
      }
    }
  }
}

QuadRows rows_of_a(const WgmmaProduct& product, int quad, UnitReader values) {
  QuadRows rows{};
  if (product.form.a_in_registers) {
    for (int place = 0; place < 4; ++place) {
      rows.unpack(product.registers[4 * quad + place].a_at_issue.data(), place, values);
    }
    return rows;
  }
  const int row = 16 * (quad / 8) + quad % 8;
  for (int k = 0; k < kDepth; ++k) {
    rows.at[0][k] = values[product.a.at(row, k)];
    rows.at[1][k] = values[product.a.at(row + 8, k)];
  }
  return rows;
}

PAGEWARP_SIM_VECTORISED void multiply_quad(const WgmmaProduct& product, int quad,
                                           const QuadRows& rows, const SpreadB& b,
                                           bool accumulate) {
  Float8 a[kDepth];
  for (int k = 0; k < kDepth; ++k) {
    const float upper = rows.at[0][k];
    const float lower = rows.at[1][k];
    a[k] = Float8{upper, upper, lower, lower, upper, upper, lower, lower};
  }
  const int slabs = product.form.n / kSlabColumns;
  for (int place = 0; place < 4; ++place) {
    auto* d = static_cast<float*>(product.registers[4 * quad + place].d);
    for (int slab = 0; slab < slabs; ++slab, d += 8) {
      Float8 sum{};
      if (accumulate) std::memcpy(&sum, d, sizeof(sum));
#pragma GCC unroll 16
      for (int k = 0; k < kDepth; ++k) sum += a[k] * b.at[place][slab][k];
      std::memcpy(d, &sum, sizeof(sum));
    }
  }
}

void check_operands_unchanged(Block& block, const WgmmaProduct& product) {
  try {
    product.a.check_unchanged(block.shared);
    product.b.check_unchanged(block.shared);
    for (const WgmmaProduct::Registers& registers : product.registers) {
      if (registers.positions != nullptr && *registers.positions != registers.positions_at_issue) {
        fail("its positions changed, or left their scope, between its issue and this wait");
      }
      if (product.form.a_in_registers &&
          !std::equal(registers.a_at_issue.begin(), registers.a_at_issue.end(), registers.a)) {
        fail("its A registers changed, or left their scope, between its issue and this wait");
      }
    }
  } catch (const Fault& fault) {
    fail("the wgmma at ", product.site, " lost an operand: ", fault.what());
  }
}

void multiply_dense(const WgmmaProduct& product) {
  static SpreadB b;  // Too large for a fiber's stack.
  for (int byte = 0; byte < (is_fp8(product.form.type) ? 2 : 1); ++byte) {
    const UnitReader values(product.form.type, byte);
    const bool accumulate = product.form.accumulate || byte > 0;
    spread_b(product, values, b);
    for (int quad = 0; quad < kQuads; ++quad)
      multiply_quad(product, quad, rows_of_a(product, quad, values), b, accumulate);
  }
}

/// The units of K in B.
int depth_of_b(const WgmmaForm& form) {
  return form.product == Product::kSparse ? 2 * kDepth : kDepth;
}

struct RowsOfB {
  Float8 at[4 * kDepth][kMaxColumns / 8];
};

/// One row of an integer or a sparse product. A float holds a sum of 32 products of bytes exactly.
PAGEWARP_SIM_VECTORISED void multiply_row(const WgmmaProduct& product, const NumberReader& number,
                                          const RowsOfB& b, int row, Float8* sums) {
  const WgmmaForm& form = product.form;
  const WgmmaProduct::Registers* warp = &product.registers[row / 16 * kLanes];
  const auto registers_of = [&](int lane) { return warp[lane].a_at_issue.data(); };
  const auto positions_of = [&](int lane) { return warp[lane].positions_at_issue; };
  const int per_unit = number.per_unit();
  for (int i = 0; i < kDepth * per_unit; ++i) {
    const u32 unit = form.a_in_registers ? unit_in_registers(registers_of, row % 16, i / per_unit)
                                         : product.a.at(row, i / per_unit);
    const int k = form.product == Product::kSparse
                      ? column_of_survivor(positions_of, per_unit, form.selector, row % 16, i)
                      : i;
    const float value = number(unit, i % per_unit);
    for (int n = 0; n < form.n / 8; ++n) sums[n] += value * b.at[k][n];
  }
}

void add_row(const WgmmaProduct& product, int row, const Float8* sums) {
  const WgmmaForm& form = product.form;
  for (int n = 0; n < form.n; ++n) {
    void* d = product.registers[(row / 16 * kLanes) + sum_lane(row % 16, n)].d;
    const float sum = sums[n / 8][n % 8];
    if (form.product == Product::kIntegers) {
      int& total = static_cast<int*>(d)[sum_index(row % 16, n)];
      if (!form.accumulate) total = 0;
      add_wrapping(total, static_cast<int>(sum));
    } else {
      float& total = static_cast<float*>(d)[sum_index(row % 16, n)];
      total = form.accumulate ? total + sum : sum;
    }
  }
}

void multiply_by_rows(const WgmmaProduct& product) {
  const WgmmaForm& form = product.form;
  const NumberReader number(form.type, form.product == Product::kIntegers);
  const int per_unit = number.per_unit();
  static RowsOfB b;  // Too large for a fiber's stack.
  for (int n = 0; n < form.n; ++n) {
    for (int k = 0; k < depth_of_b(form); ++k) {
      for (int i = 0; i < per_unit; ++i)
        b.at[(k * per_unit) + i][n / 8][n % 8] = number(product.b.at(n, k), i);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    Float8 sums[kMaxColumns / 8]{};
    multiply_row(product, number, b, row, sums);
    add_row(product, row, sums);
  }
}

void finish_oldest(Block& block, Warpgroup& group) {
  const WgmmaProduct& product = group.pending.front();
  check_operands_unchanged(block, product);
  if (product.form.product == Product::kDense) {
    multiply_dense(product);
  } else {
    multiply_by_rows(product);
  }
  group.pending.pop_front();
  ++group.finished;
}

void read_shared_operands(Block& block, WgmmaProduct& product) {
  const WgmmaForm& form = product.form;
  const int thread = block.thread().index;
  if (!form.a_in_registers)
    product.a = SharedOperand(block.shared, form.a_descriptor, kRows, kDepth, true, thread);
  product.b = SharedOperand(block.shared, form.b_descriptor, form.n, depth_of_b(form),
                            !form.transpose_b, thread);
}

Warpgroup& warpgroup_of(Block& block) {
  const std::size_t index = block.thread().index / kWarpgroupThreads;
  if (index >= block.warpgroups.size()) fail("the thread is not in a whole warpgroup");
  return block.warpgroups[index];
}

Warpgroup::Member& member_of(Block& block) {
  return warpgroup_of(block).members[block.thread().index % kWarpgroupThreads];
}

std::string describe(const WgmmaForm& form) {
  return text("N ", form.n, ", descriptors ", hex(form.a_descriptor), " and ",
              hex(form.b_descriptor), form.accumulate ? ", accumulating" : ", overwriting");
}

}  // namespace

void wgmma_fence(Site site) {
  member_of(Block::enter("wgmma_fence", site, Needs::kSm90Only)).has_fenced = true;
}

void wgmma(const WgmmaForm& form, void* d, const u32* a, const u32* positions, Site site) {
  Block& block = Block::enter("wgmma", site, Needs::kSm90Only);
  Warpgroup& group = warpgroup_of(block);
  Warpgroup::Member& member = member_of(block);
  if (!member.has_fenced) fail("no wgmma_fence came before it");

  const std::size_t position = member.issued++ - group.finished;
  if (position == group.pending.size()) {
    group.pending.emplace_back().form = form;
    group.pending.back().site = site;
  }
  WgmmaProduct& product = group.pending[position];
  if (form != product.form) {
    fail("the warpgroup disagrees: this thread gives ", describe(form), "; another, at ",
         product.site, ", gave ", describe(product.form));
  }
  WgmmaProduct::Registers& registers = product.registers[block.thread().index % kWarpgroupThreads];
  registers.d = d;
  registers.a = a;
  registers.positions = positions;
  if (positions != nullptr) registers.positions_at_issue = *positions;
  if (form.a_in_registers) std::copy_n(a, 4, registers.a_at_issue.begin());

  if (++product.issued_threads < kWarpgroupThreads) return;
  read_shared_operands(block, product);
  block.scheduler.wake(group.waiters);
}

void wgmma_commit(Site site) {
  Warpgroup::Member& member = member_of(Block::enter("wgmma_commit", site, Needs::kSm90Only));
  member.group_ends.push_back(member.issued);
}

void wgmma_wait(int pending_groups, Site site) {
  Block& block = Block::enter("wgmma_wait", site, Needs::kSm90Only);
  Warpgroup& group = warpgroup_of(block);
  const std::vector<int>& ends = member_of(block).group_ends;
  const int groups = static_cast<int>(ends.size()) - pending_groups;
  int covered = groups > 0 ? ends[groups - 1] : 0;
  block.scheduler.converge(covered, [](Lanes<int>) {});

  if (pending_groups > 0 && !group.pending.empty() && member_of(block).issued > covered &&
      group.pending.back().form.product == Product::kSparse) {
    fail("it leaves a sparse product running, whose positions ptxas may overwrite");
  }
  if (group.finished < covered && !group.eager) block.scheduler.linger();
  while (group.finished < covered) {
    const WgmmaProduct& oldest = group.pending.front();
    if (oldest.issued_threads == kWarpgroupThreads) {
      finish_oldest(block, group);
      continue;
    }
    block.scheduler.sleep(group.waiters, [&oldest] {
      return text("the wgmma at ", oldest.site, ", which only ", oldest.issued_threads,
                  " of 128 threads have issued");
    });
  }
}

void check_no_wgmma_pending(Block& block) {
  if (block.thread().index / kWarpgroupThreads >= std::ssize(block.warpgroups)) return;
  const Warpgroup& group = warpgroup_of(block);
  if (member_of(block).issued <= group.finished) return;
  Block::enter("wgmma", group.pending.front().site);
  fail("the thread ended with this product pending");
}

}  // namespace pagewarp::sim
