// What NVRTC declares before a program starts, as far as a user's attention variant may need it.
// The functions are the C library's, declared here because its headers are slow to compile.
#pragma once

#include "device/types.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
#define __device__
#define __host__
#define __forceinline__ inline

// Each gives name(double), name(float) and namef(float).
#define PW_SIM_UNARY(name)                  \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  inline float name(float x) { return name##f(x); }
#define PW_SIM_BINARY(name)                        \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  inline float name(float x, float y) { return name##f(x, y); }

#define PW_SIM_MIN_MAX(Result, A, B)                                     \
  inline Result min(A a, B b) { return pagewarp::lesser<Result>(a, b); } \
  inline Result max(A a, B b) { return pagewarp::greater<Result>(a, b); }

// clang-format off
#pragma GCC visibility push(default)
PW_SIM_UNARY(exp) PW_SIM_UNARY(exp2) PW_SIM_UNARY(expm1)
PW_SIM_UNARY(log) PW_SIM_UNARY(log2) PW_SIM_UNARY(log10) PW_SIM_UNARY(log1p)
PW_SIM_UNARY(sin) PW_SIM_UNARY(cos) PW_SIM_UNARY(tan) PW_SIM_UNARY(atan)
PW_SIM_UNARY(sinh) PW_SIM_UNARY(cosh) PW_SIM_UNARY(tanh) PW_SIM_UNARY(erf) PW_SIM_UNARY(erfc)
PW_SIM_UNARY(sqrt) PW_SIM_UNARY(fabs)
PW_SIM_UNARY(floor) PW_SIM_UNARY(ceil) PW_SIM_UNARY(trunc) PW_SIM_UNARY(round) PW_SIM_UNARY(rint)
PW_SIM_BINARY(pow) PW_SIM_BINARY(fmod) PW_SIM_BINARY(atan2) PW_SIM_BINARY(copysign)
PW_SIM_BINARY(fmin) PW_SIM_BINARY(fmax)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" int abs(int) noexcept;
#pragma GCC visibility pop

PW_SIM_MIN_MAX(int, int, int)
PW_SIM_MIN_MAX(unsigned, unsigned, unsigned)
PW_SIM_MIN_MAX(unsigned, unsigned, int)
PW_SIM_MIN_MAX(unsigned, int, unsigned)
PW_SIM_MIN_MAX(long long, long long, long long)
PW_SIM_MIN_MAX(unsigned long long, unsigned long long, unsigned long long)
// clang-format on

#undef PW_SIM_UNARY
#undef PW_SIM_BINARY
#undef PW_SIM_MIN_MAX

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(float a, double b) { return fmin(double{a}, b); }
inline double max(float a, double b) { return fmax(double{a}, b); }
inline double min(double a, float b) { return fmin(a, double{b}); }
inline double max(double a, float b) { return fmax(a, double{b}); }
inline float abs(float x) { return fabsf(x); }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline float rsqrtf(float x) { return 1.0F / sqrtf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
