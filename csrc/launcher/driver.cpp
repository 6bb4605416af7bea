#include "driver.h"

#include <dlfcn.h>

#include <map>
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

void* open_library() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
  return library;
}

Driver open_driver() {
  void* library = open_library();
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

int driver_version() {
  int version = 0;
  reinterpret_cast<decltype(&cuDriverGetVersion)>(
      find_symbol(open_library(), "cuDriverGetVersion"))(&version);
  return version;
}

// Python's lock guards the table.
const Device& open_device(int index) {
  static std::map<int, Device> opened;
  if (const auto found = opened.find(index); found != opened.end()) return found->second;
  Device device;
  check(driver().cuInit(0), "start");
  check(driver().cuDeviceGet(&device.handle, index), "find the device");
  check(driver().cuDevicePrimaryCtxRetain(&device.primary_context, device.handle),
        "open the device");
  return opened[index] = device;
}

ContextScope::ContextScope(const Device& device) {
  CUcontext current;
  check(driver().cuCtxGetCurrent(&current), "read the current context");
  if (current == device.primary_context) return;
  CUdevice owner;
  if (current && driver().cuCtxGetDevice(&owner) == CUDA_SUCCESS && owner == device.handle) return;
  check(driver().cuCtxPushCurrent(device.primary_context), "select the device");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace ext
