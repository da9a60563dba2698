#pragma once

/// Marks an entry point that the runtime finds with dlsym.
#define PAGEWARP_SIM_EXPORT extern "C" __attribute__((visibility("default")))
