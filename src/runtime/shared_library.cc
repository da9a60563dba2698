#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "pagewarp/error.h"

namespace pagewarp {

SharedLibrary::SharedLibrary(const std::string& name)
    : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ != nullptr) return;
  const char* reason = dlerror();
  throw Error(reason != nullptr ? reason : name + ": cannot be opened");
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) throw Error(path() + " has no function " + symbol);
  return address;
}

}  // namespace pagewarp
