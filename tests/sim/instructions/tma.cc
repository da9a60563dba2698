#include "instructions/tma.h"

#include <bit>
#include <cstring>
#include <utility>

#include "machine/cluster.h"

namespace pagewarp::sim {
namespace {

constexpr int kTargetAlignment = 128;
constexpr int kTurnsPerEagerCopy = 8;  // On average.

TiledMap decode(const Block& block, const TensorMap& map) {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(&map) - reinterpret_cast<std::uintptr_t>(block.launch.args);
  if (offset >= static_cast<std::uintptr_t>(block.launch.kernel->args_bytes)) {
    fail("the tensor map is not among the kernel's arguments; pass it by reference");
  }
  TiledMap tiled;
  std::memcpy(static_cast<void*>(&tiled), &map, sizeof(tiled));
  if (tiled.tag != TiledMap::kTag) fail("the tensor map was not made by cuTensorMapEncodeTiled");
  return tiled;
}

/// The start of the array's row that is the box's `row`th, or null if that is outside the array.
const u8* find_row(const TiledMap& map, const int* coordinates, int row) {
  i64 offset = 0;
  for (int axis = 1; axis < map.rank; ++axis) {
    const i64 position = i64{coordinates[axis]} + row % map.box[axis];
    if (position < 0 || position >= map.sizes[axis]) return nullptr;
    offset += position * map.stride_bytes[axis];
    row /= map.box[axis];
  }
  return map.data + offset;
}

/// The box in row-major order, with zeros where it lies outside the array.
std::vector<Chunk> read_box(Block& block, const TiledMap& map, const int* coordinates) {
  const i64 item_bytes = map.stride_bytes[0];
  const i64 row_bytes = map.box[0] * item_bytes;
  const i64 start = coordinates[0] * item_bytes;
  if (start % kChunkBytes != 0)
    fail("the box starts ", start, " bytes into a row, which is not a multiple of 16");
  const i64 first = greater(start, i64{0});
  const i64 bytes = lesser(start + row_bytes, map.sizes[0] * item_bytes) - first;

  int rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  std::vector<Chunk> box(rows * row_bytes / kChunkBytes);
  for (int row = 0; row < rows && bytes > 0; ++row) {
    const u8* source = find_row(map, coordinates, row);
    if (source == nullptr) continue;
    block.check_global(Access::kLoad, source + first, static_cast<int>(bytes), kChunkBytes);
    std::memcpy(reinterpret_cast<u8*>(box.data()) + row * row_bytes + (first - start),
                source + first, bytes);
  }
  return box;
}

void check_run(Block& block, const void* source, int bytes) {
  if (bytes <= 0 || bytes % kChunkBytes != 0)
    fail("the size is ", bytes, "; it must be a positive multiple of 16");
  block.check_global(Access::kLoad, source, bytes, kChunkBytes);
}

u32 address_of(const TmaUnit::Copy& copy, std::size_t chunk) {
  return swizzled(copy.target + static_cast<u32>(chunk) * kChunkBytes, copy.swizzle_bytes);
}

int bytes_of(const TmaUnit::Copy& copy) { return static_cast<int>(copy.data.size()) * kChunkBytes; }

/// All but its barrier, for the running thread.
TmaUnit::Copy copy_of_box(Block& block, u32 target, const TensorMap& map, const int* coordinates,
                          int rank) {
  const TiledMap tiled = decode(block, map);
  if (tiled.rank != rank)
    fail("it gives ", rank, " coordinates for a map of ", tiled.rank, " axes");
  if (tiled.swizzle_bytes > kChunkBytes &&
      tiled.box[0] * tiled.stride_bytes[0] != tiled.swizzle_bytes) {
    fail("a box whose rows are shorter than the swizzle span is not modelled");
  }
  const Thread& thread = block.thread();
  return {read_box(block, tiled, coordinates),
          target,
          tiled.swizzle_bytes,
          0,
          thread.index,
          thread.instruction,
          thread.site};
}

void send_box(Block& receiver, TmaUnit::Copy copy, u32 barrier) {
  copy.barrier_index = find_mbarrier(receiver, barrier);
  receiver.shared.at(copy.target, bytes_of(copy), kTargetAlignment);
  receiver.tma.issue(receiver, std::move(copy));
}

}  // namespace

void TmaUnit::issue(Block& block, Copy copy) {
  Chunk poison;
  std::memset(&poison, kPoison, sizeof(poison));
  for (std::size_t i = 0; i < copy.data.size(); ++i)
    block.shared.store_async(address_of(copy, i), poison);
  pending_.push_back(std::move(copy));
}

void TmaUnit::land(Block& block, std::size_t position) {
  const Copy& copy = pending_[position];
  for (std::size_t i = 0; i < copy.data.size(); ++i)
    block.shared.store_async(address_of(copy, i), copy.data[i]);
  complete_bytes(block, copy.barrier_index, bytes_of(copy));
  pending_.erase(pending_.begin() + static_cast<std::ptrdiff_t>(position));
}

bool TmaUnit::advance(Block& block, bool stuck) {
  if (pending_.empty()) return false;
  if (!stuck && !(block.eager && block.random.one_in(kTurnsPerEagerCopy))) return false;
  const std::size_t first = block.random.below(static_cast<int>(pending_.size()));
  for (std::size_t step = 0; step < pending_.size(); ++step) {
    const std::size_t position = (first + step) % pending_.size();
    if (stuck && block.mbarriers[pending_[position].barrier_index].waiters == WaitList{}) continue;
    land(block, position);
    return true;
  }
  return false;
}

void TmaUnit::check_none_pending() const {
  if (pending_.empty()) return;
  fail("thread ", pending_[0].thread, ", ", pending_[0].instruction, " at ", pending_[0].site,
       ": the block ended with this copy pending");
}

void prefetch_tensor_map(const TensorMap& map, Site site) {
  decode(Block::enter("prefetch_tensor_map", site, Needs::kSm90OrLater), map);
}

void tma_load(u32 target, const TensorMap& map, const int* coordinates, int rank, u32 barrier,
              Site site) {
  Block& block = Block::enter("tma_load", site, Needs::kSm90OrLater);
  send_box(block, copy_of_box(block, target, map, coordinates, rank), barrier);
}

void tma_load_multicast(u32 target, const TensorMap& map, const int* coordinates, int rank,
                        u32 barrier, u32 mask, Site site) {
  Block& block = Block::enter("tma_load_multicast", site, Needs::kSm90OrLater);
  if (mask == 0) fail("the mask names no block");
  const TmaUnit::Copy copy = copy_of_box(block, target, map, coordinates, rank);
  for (; mask != 0; mask &= mask - 1) {
    send_box(block.cluster.live_block(std::countr_zero(mask)), copy, barrier);
  }
}

void tma_copy(u32 target, const void* source, int bytes, u32 barrier, Site site) {
  Block& block = Block::enter("tma_copy", site, Needs::kSm90OrLater);
  check_run(block, source, bytes);
  block.shared.at(target, bytes, kChunkBytes);
  std::vector<Chunk> data(bytes / kChunkBytes);
  std::memcpy(data.data(), source, bytes);
  block.tma.issue(block, {std::move(data), target, kChunkBytes, find_mbarrier(block, barrier),
                          block.thread().index, "tma_copy", site});
}

}  // namespace pagewarp::sim
