// Goes in front of the simulator, and prints each launch with its source instead of running it.
// A cubin here is the kernel's few lines of text, so nothing is compiled either.
#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <string>

namespace {

std::string& text_of(void* handle) { return *static_cast<std::string*>(handle); }

}  // namespace

extern "C" {

int nvrtcCreateProgram(void** program, const char* source, const char* /*name*/, int /*count*/,
                       const char* const* /*headers*/, const char* const* /*names*/) {
  *program = new std::string(source);
  std::ranges::replace(text_of(*program), '\n', ' ');
  return 0;
}

int nvrtcCompileProgram(void* /*program*/, int /*count*/, const char* const* /*options*/) {
  return 0;
}

int nvrtcGetProgramLogSize(void* /*program*/, std::size_t* bytes) {
  *bytes = 1;
  return 0;
}

int nvrtcGetProgramLog(void* /*program*/, char* log) {
  *log = '\0';
  return 0;
}

int nvrtcGetCUBINSize(void* program, std::size_t* bytes) {
  *bytes = text_of(program).size() + 1;
  return 0;
}

int nvrtcGetCUBIN(void* program, char* cubin) {
  std::memcpy(cubin, text_of(program).c_str(), text_of(program).size() + 1);
  return 0;
}

int nvrtcDestroyProgram(void** program) {
  delete &text_of(*program);
  return 0;
}

int cuModuleLoadData(void** module, const void* cubin) {
  *module = new std::string(static_cast<const char*>(cubin));
  return 0;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = new std::string(std::string(name) + " " + text_of(module));
  return 0;
}

int cuFuncSetAttribute(void* /*function*/, int /*attribute*/, int /*value*/) { return 0; }

int cuLaunchKernelEx(const void* /*config*/, void* function, void** /*args*/, void** /*extra*/) {
  std::fprintf(stderr, "launch %s\n", text_of(function).c_str());
  return 0;
}
}
