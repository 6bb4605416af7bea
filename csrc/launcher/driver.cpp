#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ext {
namespace {

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + name +
                             ": torchext needs a driver for CUDA 12.4 or later");
  }
  return symbol;
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
  Driver functions;
// cuda.h renames some functions (cuMemAlloc_v2), so names are expanded before they are quoted.
#define EXT_QUOTE(name) #name
#define EXT_LOAD(name) \
  functions.name =     \
      reinterpret_cast<decltype(functions.name)>(find_symbol(library, EXT_QUOTE(name)));
  EXT_DRIVER_FUNCTIONS(EXT_LOAD)
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = open_driver();
  return functions;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           (text ? text : "unknown error"));
}

CUcontext primary_context(int device) {
  CUdevice handle;
  CUcontext context;
  check(driver().cuInit(0), "start");
  check(driver().cuDeviceGet(&handle, device), "find the device");
  check(driver().cuDevicePrimaryCtxRetain(&context, handle), "open the device");
  return context;
}

ContextScope::ContextScope(CUcontext context) {
  CUcontext current;
  check(driver().cuCtxGetCurrent(&current), "read the current context");
  if (current == context) return;
  check(driver().cuCtxPushCurrent(context), "select the device");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace ext
