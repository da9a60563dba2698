#include "packed/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/float_formats.h"
#include "packed/header.h"

namespace pagewarp::packed {
namespace {

void check_options(const Checker& check, const Checkpoint& checkpoint) {
  check.range("format", static_cast<int>(checkpoint.format), 0,
              static_cast<int>(CheckpointFormat::kCompressedTensors));
  const bool awq = checkpoint.format == CheckpointFormat::kAwq;
  if (checkpoint.bits != 4 && (awq || checkpoint.bits != 8)) {
    check.fail("bits is " + std::to_string(checkpoint.bits) +
               (awq ? "; AWQ must have 4" : "; it must be 4 or 8"));
  }
  if (checkpoint.group_size < 0 || checkpoint.group_size % 32 != 0) {
    check.fail("group_size is " + std::to_string(checkpoint.group_size) +
               "; it must be a multiple of 32, or stand for a whole row");
  }
  if (checkpoint.weights.rank != 3)
    check.shape("weights", checkpoint.weights, {{"rows"}, {"columns"}});
  check.dtype("weights", checkpoint.weights, {DType::kInt32});
  check.dtype("scales", checkpoint.scales, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  const DType dtype = checkpoint.dtype.value_or(checkpoint.scales.dtype);
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16) {
    check.fail_type(
        std::string(checkpoint.dtype ? "dtype is " : "dtype is not given, and scales is ") +
        dtype_name(dtype) + "; dtype must be float16 or bfloat16");
  }
}

}  // namespace

CheckpointReader::CheckpointReader(const Checker& check, const Checkpoint& checkpoint)
    : check_(check),
      format_(checkpoint.format),
      bits_(checkpoint.bits),
      word_shift_(bits_ == 4 ? 3 : 2),
      scale_type_(checkpoint.scales.dtype) {
  check_options(check, checkpoint);
  info_.kind = bits_ == 4 ? PackedKind::kInt4 : PackedKind::kInt8;
  info_.dtype = checkpoint.dtype.value_or(scale_type_);
  read_sizes(checkpoint.weights);
  weights_ = read_axes("weights", checkpoint.weights, {"channels"}, {"depth"});

  const int groups = count_groups(checkpoint);
  scales_ =
      read_axes("scales", checkpoint.scales, {"channels", info_.channels}, {"groups", groups});
  if (checkpoint.zeros.given()) {
    check.dtype("zeros", checkpoint.zeros, {DType::kInt32});
    zeros_ = read_axes("zeros", checkpoint.zeros, {"words", info_.channels >> word_shift_},
                       {"groups", groups});
  }
  columns_ = sort_columns(check, column_groups(checkpoint, groups), groups);
  if (columns_.moved && info_.experts != 0) {
    check.fail("group_index is not sorted into whole groups; experts cannot have act-order");
  }
  info_.group = columns_.run;
  info_.sorted_depth = columns_.moved ? static_cast<int>(columns_.order.size()) : 0;
  check_weight_count(check, info_);  // Again, with the padding of act-order.
  info_.zero_points = has_own_zeros();
  info_.bytes = total_bytes(info_);
}

void CheckpointReader::read_sizes(const TensorView& weights) {
  const int first = weights.rank - 2;
  if (first == 1) {
    check_.range("the number of experts in weights", weights.shape[0], 1, kMaxExperts);
    info_.experts = static_cast<int>(weights.shape[0]);
  }
  const auto size = [&](const char* name, int axis, bool in_words) {
    check_.range("each axis of weights", weights.shape[first + axis], 1, kMaxSize);
    const int count = static_cast<int>(weights.shape[first + axis]) << (in_words ? word_shift_ : 0);
    check_size(check_, name, count);
    return count;
  };
  const bool awq = format_ == CheckpointFormat::kAwq;
  const int channel_axis = format_ == CheckpointFormat::kCompressedTensors ? 0 : 1;
  info_.channels = size("the number of channels in weights", channel_axis, awq);
  info_.depth = size("the depth of weights", 1 - channel_axis, !awq);
  check_weight_count(check_, info_);
}

Axes CheckpointReader::read_axes(const char* name, const TensorView& tensor, Axis channels,
                                 Axis other) const {
  const bool channels_first = format_ == CheckpointFormat::kCompressedTensors;
  const Axis rows = channels_first ? channels : other;
  const Axis columns = channels_first ? other : channels;
  const int first = info_.experts == 0 ? 0 : 1;
  if (first == 0) {
    check_.shape(name, tensor, {rows, columns});
  } else {
    check_.shape(name, tensor, {{"experts", info_.experts}, rows, columns});
  }
  check_.on_device(name, tensor, Device::cpu());
  check_.elements(name, tensor);
  return {tensor.data,
          {first * tensor.strides[0], tensor.strides[first + (channels_first ? 0 : 1)],
           tensor.strides[first + (channels_first ? 1 : 0)]}};
}

int CheckpointReader::count_groups(const Checkpoint& checkpoint) const {
  if (!checkpoint.group_index.given()) {
    return checkpoint.group_size == 0 ? 1 : 1 + ((info_.depth - 1) / checkpoint.group_size);
  }
  // A shard along the depth keeps the scales of all groups.
  const TensorView& scales = checkpoint.scales;
  (void)read_axes("scales", scales, {"channels", info_.channels}, {"groups"});
  const bool last = format_ == CheckpointFormat::kCompressedTensors;
  const std::int64_t groups = scales.shape[scales.rank - (last ? 1 : 2)];
  check_.range("the number of groups in scales", groups, 1, kMaxSize);
  return static_cast<int>(groups);
}

std::vector<int> CheckpointReader::column_groups(const Checkpoint& checkpoint, int groups) const {
  std::vector<int> result(info_.depth);
  const TensorView& index = checkpoint.group_index;
  if (!index.given()) {
    for (int column = 0; column < info_.depth && groups > 1; ++column) {
      result[column] = column / checkpoint.group_size;
    }
    return result;
  }
  const Axis depth{"depth", info_.depth};
  if (info_.experts == 0) {
    check_.tensor("group_index", index, Device::cpu(), DType::kInt32, {depth});
  } else {
    check_.tensor("group_index", index, Device::cpu(), DType::kInt32,
                  {{"experts", info_.experts}, depth});
  }
  check_.elements("group_index", index);
  const Axes axes{index.data, {index.strides[0], 0, index.strides[index.rank - 1]}};
  for (int column = 0; column < info_.depth; ++column) {
    const int group = result[column] = axes.at<int>(0, 0, column);
    if (group < 0 || group >= groups) {
      check_.fail("group_index is " + std::to_string(group) + " at column " +
                  std::to_string(column) + "; scales has groups 0 to " +
                  std::to_string(groups - 1));
    }
    for (int expert = 1; expert < info_.experts; ++expert) {
      if (axes.at<int>(expert, 0, column) == group) continue;
      check_.fail("group_index differs between experts 0 and " + std::to_string(expert) +
                  " at column " + std::to_string(column) + "; experts cannot have act-order");
    }
  }
  return result;
}

bool CheckpointReader::has_own_zeros() const {
  if (zeros_.data == nullptr) return false;
  for (int expert = 0; expert < std::max(info_.experts, 1); ++expert) {
    for (const int group : columns_.run_groups) {
      for (int channel = 0; channel < info_.channels; ++channel) {
        if (zero(expert, channel, group) != 1 << (bits_ - 1)) return true;
      }
    }
  }
  return false;
}

std::string CheckpointReader::place(int expert, int channel, int group) const {
  return (info_.experts == 0 ? "" : "expert " + std::to_string(expert) + ", ") + "channel " +
         std::to_string(channel) + ", group " + std::to_string(group);
}

u8 CheckpointReader::zero(int expert, int channel, int group) const {
  const u32 zero =
      channel_field(zeros_, expert, channel, group) + (format_ == CheckpointFormat::kGptq ? 1 : 0);
  if (zero > 255) {
    check_.fail("zeros gives 256 at " + place(expert, channel, group) +
                "; it must be at most 255. GPTQ v1 stores each zero point less 1: is this v2?");
  }
  return static_cast<u8>(zero);
}

u16 CheckpointReader::scale(int expert, int channel, int group) const {
  float value = 0;
  if (scale_type_ == DType::kFloat32) {
    value = scales_.at<float>(expert, channel, group);
  } else {
    const u16 code = scales_.at<u16>(expert, channel, group);
    value = scale_type_ == DType::kFloat16 ? float_from_code<Element::kF16>(code)
                                           : float_from_code<Element::kBF16>(code);
  }
  const bool half = info_.dtype == DType::kFloat16;
  const u32 code =
      half ? code_from_float<Element::kF16>(value) : code_from_float<Element::kBF16>(value);
  if (!std::isfinite(half ? float_from_code<Element::kF16>(code)
                          : float_from_code<Element::kBF16>(code))) {
    check_.fail("scales is " + number_string(value) + " at " + place(expert, channel, group) +
                "; it must be finite in " + dtype_name(info_.dtype));
  }
  return static_cast<u16>(code);
}

}  // namespace pagewarp::packed
