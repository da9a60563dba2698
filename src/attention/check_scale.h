// Checks the scale of quantised data against that data.
#pragma once

#include "attention/kernels/problem.h"
#include "attention/row_axes.h"
#include "core/checks.h"
#include "pagewarp/kv_layout.h"

namespace pagewarp::attn {

/// `data` has been checked, and has these axes before its last.
RowScales check_scale(const Checker& check, const char* name, const Scale& scale,
                      const TensorView& data, RowAxes axes);

constexpr bool varies_by_token(const RowScales& scales) {
  return scales.entries.page_stride != 0 || scales.entries.slot_stride != 0;
}

}  // namespace pagewarp::attn
