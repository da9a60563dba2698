#include "instructions/descriptor.h"

#include <array>
#include <cstring>

#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

constexpr int kChunkElements = kChunkBytes / sizeof(u16);

/// Memory is in lines along the major axis, and a group is eight lines.
class Layout {
 public:
  explicit Layout(u64 descriptor)
      : start_(field(descriptor, 0)),
        leading_bytes_(field(descriptor, 16)),
        stride_bytes_(field(descriptor, 32)),
        span_bytes_(std::array<u32, 4>{kChunkBytes, 128, 64, 32}[descriptor >> 62]) {
    if ((descriptor & ~0xC000'3FFF'3FFF'3FFFULL) != 0) {
      fail("descriptor ", hex(descriptor),
           " sets a reserved bit, or a base offset, which is not modelled");
    }
  }

  /// The address of the `chunk`th 16 bytes of a line.
  [[nodiscard]] u32 address(u32 line, u32 chunk, bool k_major) const {
    // Unswizzled, the leading offset is always along K, which is across the lines if MN-major.
    const bool swapped = !k_major && span_bytes_ == kChunkBytes;
    const u32 group_bytes = swapped ? leading_bytes_ : stride_bytes_;
    const u32 panel_bytes = swapped ? stride_bytes_ : leading_bytes_;
    const u32 byte = chunk * kChunkBytes;
    return swizzled(start_ + line / 8 * group_bytes + line % 8 * span_bytes_ +
                        byte / span_bytes_ * panel_bytes + byte % span_bytes_,
                    span_bytes_);
  }

 private:
  static u32 field(u64 descriptor, int first_bit) {
    return static_cast<u32>(descriptor >> first_bit & 0x3FFF) << 4;
  }

  u32 start_;
  u32 leading_bytes_;
  u32 stride_bytes_;
  u32 span_bytes_;
};

}  // namespace

SharedOperand::SharedOperand(SharedMemory& shared, u64 descriptor, int width, int depth,
                             bool k_major, int thread)
    : elements_(static_cast<std::size_t>(width) * depth),
      mn_stride_(k_major ? depth : 1),
      k_stride_(k_major ? 1 : width) {
  const Layout layout(descriptor);
  const int lines = k_major ? width : depth;
  const int chunks_per_line = (k_major ? depth : width) / kChunkElements;
  addresses_.reserve(elements_.size() / kChunkElements);
  for (int line = 0; line < lines; ++line) {
    for (int chunk = 0; chunk < chunks_per_line; ++chunk) {
      const u32 address = layout.address(line, chunk, k_major);
      const Chunk bytes = shared.load_async(address, thread);
      std::memcpy(&elements_[addresses_.size() * kChunkElements], &bytes, kChunkBytes);
      addresses_.push_back(address);
    }
  }
}

void SharedOperand::check_unchanged(SharedMemory& shared) const {
  for (std::size_t i = 0; i < addresses_.size(); ++i) {
    const u8* now = shared.at(addresses_[i], kChunkBytes, kChunkBytes);
    if (std::memcmp(now, &elements_[i * kChunkElements], kChunkBytes) != 0) {
      fail("shared offset ", addresses_[i] - SharedMemory::kBase,
           " changed between its issue and this wait");
    }
  }
}

}  // namespace pagewarp::sim
