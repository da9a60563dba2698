// TMA. A copy poisons its target when it is issued. It lands once a thread waits on its barrier and
// no thread can run, or, in some blocks, at a seeded time before that.
#pragma once

#include <array>
#include <vector>

#include "machine/shared_memory.h"
#include "sim/calls.h"

namespace pagewarp::sim {

struct Block;

/// What the simulator keeps in the opaque bytes of a TensorMap.
struct TiledMap {
  static constexpr u32 kTag = 0x7E45034D;
  static constexpr int kMaxRank = 5;

  u32 tag = kTag;
  int rank = 0;
  u32 swizzle_bytes = 0;  ///< kChunkBytes for none.
  std::array<int, kMaxRank> box{};
  const u8* data = nullptr;
  std::array<i64, kMaxRank> sizes{};
  std::array<i64, kMaxRank> stride_bytes{};  ///< The first is the size of an element.
};
static_assert(sizeof(TiledMap) <= sizeof(TensorMap));

class TmaUnit {
 public:
  struct Copy {
    std::vector<Chunk> data;
    u32 target;
    u32 swizzle_bytes;
    int barrier_index;
    int thread;
    const char* instruction;
    Site site;
  };

  void issue(Block& block, Copy copy);

  /// Lands at most one copy, and says whether it did.
  bool advance(Block& block, bool stuck);

  void check_none_pending() const;

 private:
  void land(Block& block, std::size_t position);

  std::vector<Copy> pending_;
};

}  // namespace pagewarp::sim
