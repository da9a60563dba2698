// tools/sanitize.py puts this in place of the library's file under racecheck, which orders only
// the accesses of the thread that arrives at an mbarrier.
#pragma once

namespace pagewarp {

constexpr int kArrivingLanes = 32;

}  // namespace pagewarp
