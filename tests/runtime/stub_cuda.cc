// Stands in for NVRTC STUB_MAJOR.1, whose cubin and log are its version, and for a driver of that
// major version that can only say so. It lets the search be tested whatever is installed.
#include <cstddef>
#include <string>

namespace {

std::string signature() { return "stub-" + std::to_string(STUB_MAJOR); }

int give_size(std::size_t* bytes) {
  *bytes = signature().size() + 1;
  return 0;
}

int give_text(char* target) {
  target[signature().copy(target, std::string::npos)] = '\0';
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-named-parameter): NVIDIA's interface.
extern "C" {

int cuDriverGetVersion(int* version) {
  *version = STUB_MAJOR * 1000;
  return 0;
}

int nvrtcVersion(int* major, int* minor) {
  *major = STUB_MAJOR;
  *minor = 1;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "stub error"; }
int nvrtcCreateProgram(void**, const char*, const char*, int, const char* const*,
                       const char* const*) {
  return 0;
}
int nvrtcCompileProgram(void*, int, const char* const*) { return 0; }
int nvrtcGetProgramLogSize(void*, std::size_t* bytes) { return give_size(bytes); }
int nvrtcGetProgramLog(void*, char* log) { return give_text(log); }
int nvrtcGetCUBINSize(void*, std::size_t* bytes) { return give_size(bytes); }
int nvrtcGetCUBIN(void*, char* cubin) { return give_text(cubin); }
int nvrtcDestroyProgram(void**) { return 0; }
}
// NOLINTEND(readability-identifier-naming,readability-named-parameter)
