// From packed weights of any kind to a dense matrix.
#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "core/element.h"
#include "core/float_formats.h"
#include "core/threads.h"
#include "gemm/formats.h"
#include "packed/header.h"
#include "packed/product.h"
#include "pagewarp/packed.h"

namespace pagewarp {
namespace packed {
namespace {

constexpr Checker kCheck("unpack_weights");

void check_out(const PackedInfo& info, const TensorView& out) {
  const Axis channels{"channels", info.channels};
  const Axis depth{"depth", info.depth};
  if (info.experts == 0) {
    kCheck.shape("out", out, {channels, depth});
  } else {
    kCheck.shape("out", out, {{"experts", info.experts}, channels, depth});
  }
  kCheck.dtype("out", out, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  kCheck.on_device("out", out, Device::cpu());
  kCheck.rows("out", out, dtype_bytes(out.dtype));
  kCheck.distinct_elements("out", out);
}

/// Where each column is stored.
std::vector<int> places_of_columns(const PackedWeights& weights) {
  const PackedInfo& info = weights.info;
  std::vector<int> places(info.depth, -1);
  if (info.sorted_depth == 0) std::iota(places.begin(), places.end(), 0);
  const int* order = order_of(weights);
  for (int place = 0; place < info.sorted_depth; ++place) {
    const int column = order[place];
    if (column == -1) continue;
    if (column < 0 || column >= info.depth || places[column] != -1) {
      kCheck.fail("the order of columns has " + std::to_string(column) + " at " +
                  std::to_string(place) + "; it must name each column once");
    }
    places[column] = place;
  }
  if (const auto missing = std::ranges::find(places, -1); missing != places.end()) {
    kCheck.fail("the order of columns lacks " + std::to_string(missing - places.begin()) +
                "; it must name each column once");
  }
  return places;
}

}  // namespace
}  // namespace packed

void unpack_weights(const PackedWeights& weights, const TensorView& out) {
  using gemm::kWidenedChannels;
  packed::check_weights(packed::kCheck, "data", weights, Device::cpu());
  packed::check_out(weights.info, out);
  packed::kCheck.apart("out", out, "data", weights.data);
  const std::vector<int> places = packed::places_of_columns(weights);
  const gemm::Form form = packed::form_of(weights.info, Element::kBF16);
  const gemm::Problem problem = packed::problem_of(weights);
  const int strips = problem.channels / kWidenedChannels;
  parallel_for(i64{problem.experts} * strips, [&](i64 task) {
    const auto expert = static_cast<int>(task / strips);
    const auto first = static_cast<int>(task % strips) * kWidenedChannels;
    std::vector<float> stored(i64{kWidenedChannels} * problem.depth);
    std::vector<float> row(places.size());
    gemm::format_of(form.weights).widen(form, problem, expert, first, stored.data());
    for (i64 i = 0; i < kWidenedChannels; ++i) {
      const float* scale = problem.channel_scales.data;
      const float factor =
          scale == nullptr ? 1 : *problem.channel_scales.at(expert, first + static_cast<int>(i));
      std::ranges::transform(places, row.begin(), [&](int place) {
        return stored[(i * problem.depth) + place] * factor;
      });
      const i64 offset = (expert * out.strides[0]) + ((first + i) * out.strides[out.rank - 2]);
      narrow_row(element_of(out.dtype), row.data(), weights.info.depth,
                 static_cast<u8*>(out.data) + (offset * dtype_bytes(out.dtype)));
    }
  });
}

}  // namespace pagewarp
