// How many of a warp's lanes arrive at an mbarrier on its behalf.
#pragma once

namespace pagewarp {

/// One is enough after `sync_warp`. compute-sanitizer's racecheck does not follow that, so
/// tools/racecheck replaces this file.
constexpr int kArrivingLanes = 1;

}  // namespace pagewarp
