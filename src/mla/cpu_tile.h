// One thread's share of MLA on the CPU: a few rows of a request, over all their keys.
#pragma once

#include "attention/kernels/batch.h"
#include "mla/checks.h"

namespace pagewarp::mla {

constexpr int kCpuTileRows = 16;

struct CpuTile {
  attn::Request request;  ///< If `sparse`, one token, with its slots for `pages`.
  int first_row;          ///< Row r is head r % heads of token r / heads.
  bool sparse;
};

/// Writes the tile's results, and returns its faults.
u32 attend_tile(const Run& run, const CpuTile& tile);

}  // namespace pagewarp::mla
