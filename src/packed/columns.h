// The order in which a checkpoint's columns are stored.
#pragma once

#include <span>
#include <vector>

#include "core/checks.h"

namespace pagewarp::packed {

/// Columns are sorted by their group, and each group but the last is padded to whole runs.
struct Columns {
  int run = 0;             ///< 32, 64 or 128: the longest that needs the least padding.
  std::vector<int> order;  ///< For each stored column, its own column, or -1.
  std::vector<int> run_groups;
  bool moved = false;  ///< Whether any column is out of its place.
};

/// `column_groups` has each column's group, which is in [0, groups).
Columns sort_columns(const Checker& check, std::span<const int> column_groups, int groups);

}  // namespace pagewarp::packed
