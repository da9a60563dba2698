// Reads the tensors of any checkpoint format by expert, channel, and column or group.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/checks.h"
#include "device/types.h"
#include "packed/columns.h"
#include "pagewarp/packed.h"

namespace pagewarp::packed {

/// A tensor's axes as expert, channel, and column or group, whatever their order in it.
struct Axes {
  const void* data = nullptr;
  std::array<std::int64_t, 3> strides{};

  template <class T>
  [[nodiscard]] T at(int expert, int channel, int index) const {
    return static_cast<const T*>(
        data)[(expert * strides[0]) + (channel * strides[1]) + (index * strides[2])];
  }
};

/// Has checked the checkpoint's shapes and group indices. It borrows the tensors.
class CheckpointReader {
 public:
  CheckpointReader(const Checker& check, const Checkpoint& checkpoint);

  [[nodiscard]] const PackedInfo& info() const { return info_; }
  [[nodiscard]] const Columns& columns() const { return columns_; }

  [[nodiscard]] u32 code(int expert, int channel, int column) const {
    if (format_ == CheckpointFormat::kAwq) return channel_field(weights_, expert, channel, column);
    return field(weights_.at<u32>(expert, channel, column >> word_shift_), column);
  }

  // These two refuse a value that cannot be stored.

  [[nodiscard]] u8 zero(int expert, int channel, int group) const;
  /// The bits of a number of the activations' type.
  [[nodiscard]] u16 scale(int expert, int channel, int group) const;

 private:
  [[nodiscard]] u32 field(u32 word, int index) const {
    return (word >> (index * bits_ % 32)) & ((1U << bits_) - 1);
  }

  /// Of a tensor whose words hold adjacent channels. AWQ has the even ones first.
  [[nodiscard]] u32 channel_field(const Axes& tensor, int expert, int channel, int index) const {
    const bool awq = format_ == CheckpointFormat::kAwq;
    return field(tensor.at<u32>(expert, channel >> word_shift_, index),
                 awq ? ((channel & 7) >> 1) + ((channel & 1) * 4) : channel);
  }

  void read_sizes(const TensorView& weights);
  [[nodiscard]] Axes read_axes(const char* name, const TensorView& tensor, Axis channels,
                               Axis other) const;
  [[nodiscard]] int count_groups(const Checkpoint& checkpoint) const;
  [[nodiscard]] std::vector<int> column_groups(const Checkpoint& checkpoint, int groups) const;
  [[nodiscard]] bool has_own_zeros() const;
  [[nodiscard]] std::string place(int expert, int channel, int group) const;

  Checker check_;
  CheckpointFormat format_;
  int bits_;
  int word_shift_;  ///< From the index of a code to that of its word.
  DType scale_type_;
  PackedInfo info_;
  Columns columns_;
  Axes weights_;
  Axes scales_;
  Axes zeros_;
};

}  // namespace pagewarp::packed
