// cuTensorMapEncodeTiled, with the rules that cuda.h gives for it.
#include <array>
#include <cstring>

#include "cuda/export.h"
#include "cuda/state.h"
#include "instructions/tma.h"
#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

constexpr std::array kElementBytes{1, 2, 4, 4, 8, 8, 2, 4, 8, 2};      // By CUtensorMapDataType.
constexpr std::array<u32, 4> kSwizzleBytes{kChunkBytes, 32, 64, 128};  // By CUtensorMapSwizzle.
constexpr int kL2Promotions = 4;

bool is_aligned(const void* address, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

void check_axis(int axis, u64 size, u64 stride_bytes, u32 box, u32 element_step) {
  if (size < 1 || size > u64{1} << 32)
    fail("axis ", axis, " has size ", size, "; it must be 1 to 2^32");
  if (axis > 0 && (stride_bytes % kChunkBytes != 0 || stride_bytes >= u64{1} << 40)) {
    fail("axis ", axis, " has a stride of ", stride_bytes,
         " bytes; it must be a multiple of 16 below 2^40");
  }
  if (box < 1 || box > 256)
    fail("the box has ", box, " elements on axis ", axis, "; it must have 1 to 256");
  if (element_step != 1) fail("element strides other than 1 are not modelled");
}

void check_box(const TiledMap& map, const Gpu& gpu) {
  const i64 row_bytes = map.box[0] * map.stride_bytes[0];
  if (row_bytes % kChunkBytes != 0)
    fail("the box's rows have ", row_bytes, " bytes; that must be a multiple of 16");
  if (map.swizzle_bytes > kChunkBytes && row_bytes > map.swizzle_bytes) {
    fail("the box's rows have ", row_bytes, " bytes, more than the swizzle span of ",
         map.swizzle_bytes);
  }
  i64 bytes = row_bytes;
  for (int axis = 1; axis < map.rank; ++axis) bytes *= map.box[axis];
  if (bytes > gpu.shared_bytes_per_sm)
    fail("a box of ", bytes, " bytes does not fit in shared memory");
}

}  // namespace

PAGEWARP_SIM_EXPORT cu::Result cuTensorMapEncodeTiled(
    void* out, int type, std::uint32_t rank, void* data, const std::uint64_t* sizes,
    const std::uint64_t* stride_bytes, const std::uint32_t* box, const std::uint32_t* element_steps,
    int interleave, int swizzle, int l2_promotion, int fill) {
  return driver_call(kInvalidValue, [&](DriverState& state) {
    current_device();
    if (state.gpu.arch < 90) fail("sm_", state.gpu.arch, " has no TMA");
    if (!is_aligned(out, alignof(TensorMap)))
      fail("the map's own address must be a multiple of 64");
    if (data == nullptr || !is_aligned(data, kChunkBytes))
      fail("the array is at ", hex(data), "; it must be at a multiple of 16, and not null");
    if (rank < 1 || rank > TiledMap::kMaxRank) fail("the rank is ", rank, "; it must be 1 to 5");
    if (type < 0 || type >= std::ssize(kElementBytes) || swizzle < 0 ||
        swizzle >= std::ssize(kSwizzleBytes) || l2_promotion < 0 || l2_promotion >= kL2Promotions ||
        interleave != cu::kTensorMapNoInterleave || fill != cu::kTensorMapFillZero) {
      fail("the type, swizzle, promotion, interleave or fill is not modelled");
    }

    TiledMap map{.rank = static_cast<int>(rank),
                 .swizzle_bytes = kSwizzleBytes[swizzle],
                 .data = static_cast<const u8*>(data)};
    for (int axis = 0; axis < map.rank; ++axis) {
      const u64 stride = axis == 0 ? kElementBytes[type] : stride_bytes[axis - 1];
      check_axis(axis, sizes[axis], stride, box[axis], element_steps[axis]);
      map.sizes[axis] = static_cast<i64>(sizes[axis]);
      map.stride_bytes[axis] = static_cast<i64>(stride);
      map.box[axis] = static_cast<int>(box[axis]);
    }
    check_box(map, state.gpu);
    std::memset(out, 0, sizeof(TensorMap));
    std::memcpy(out, &map, sizeof(map));
  });
}

}  // namespace pagewarp::sim
