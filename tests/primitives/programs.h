// The kernels of this folder, as CMake embeds them.
#pragma once

#include "primitives/fixture.h"

namespace pagewarp::test {

inline constexpr const char* kPortableProgram =
#include "portable_program.inc"
    ;

inline constexpr const char* kHopperProgram =
#include "hopper_program.inc"
    ;

inline constexpr const char* kNumberProgram =
#include "number_program.inc"
    ;

inline constexpr const char* kMixedProgram =
#include "mixed_program.inc"
    ;

inline constexpr Entry kMixedCases{"mixed_cases", kMixedProgram, kThreads};
inline constexpr Entry kNumberCases{"number_cases", kNumberProgram, kThreads};
inline constexpr Entry kPortableCases{"portable_cases", kPortableProgram, kThreads};
inline constexpr Entry kHopperCases{"hopper_cases", kHopperProgram, kThreads};
inline constexpr Entry kSendWords{"send_words", kHopperProgram, kThreads, 2};
inline constexpr Entry kShareBoxes{"share_boxes", kHopperProgram, kThreads, 2};
inline constexpr Entry kMoveRegisters{"move_registers", kHopperProgram, kRegisterThreads};

}  // namespace pagewarp::test
