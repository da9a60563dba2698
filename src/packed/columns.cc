#include "packed/columns.h"

#include <algorithm>

#include "device/types.h"
#include "packed/header.h"

namespace pagewarp::packed {
namespace {

i64 padded_depth(std::span<const int> sizes, int run) {
  i64 depth = 0;
  for (const int size : sizes) {
    if (size != 0) depth = round_up<i64>(depth, run) + size;
  }
  return round_up<i64>(depth, 8);
}

}  // namespace

Columns sort_columns(const Checker& check, std::span<const int> column_groups, int groups) {
  std::vector<int> sizes(groups);
  for (const int group : column_groups) ++sizes[group];

  Columns columns;
  columns.run =
      std::ranges::min({128, 64, 32}, {}, [&](int run) { return padded_depth(sizes, run); });
  const i64 depth = padded_depth(sizes, columns.run);
  check.range("the sorted depth", depth, 8, kMaxSize);

  std::vector<int> next(groups);
  for (int group = 0; group < groups; ++group) {
    next[group] = static_cast<int>(columns.run_groups.size()) * columns.run;
    columns.run_groups.insert(columns.run_groups.end(), ceil_div(sizes[group], columns.run), group);
  }
  columns.order.assign(depth, -1);
  for (int column = 0; const int group : column_groups) {
    const int place = next[group]++;
    columns.moved |= place != column;
    columns.order[place] = column++;
  }
  return columns;
}

}  // namespace pagewarp::packed
