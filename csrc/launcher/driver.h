// The CUDA driver, opened on first use so that the module imports on a machine without one.
#pragma once

#include <cuda.h>

namespace ext {

#define EXT_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)            \
  X(cuCtxGetDevice)             \
  X(cuCtxPopCurrent)            \
  X(cuCtxPushCurrent)           \
  X(cuDeviceGet)                \
  X(cuDevicePrimaryCtxRetain)   \
  X(cuGetErrorString)           \
  X(cuInit)                     \
  X(cuKernelGetFunction)        \
  X(cuKernelGetParamInfo)       \
  X(cuKernelSetAttribute)       \
  X(cuLaunchKernelEx)           \
  X(cuLibraryGetKernel)         \
  X(cuLibraryLoadData)          \
  X(cuMemAlloc)                 \
  X(cuMemsetD32Async)           \
  X(cuStreamGetCaptureInfo_v3)  \
  X(cuStreamGetId)              \
  X(cuStreamIsCapturing)        \
  X(cuTensorMapEncodeTiled)     \
  X(cuThreadExchangeStreamCaptureMode)

struct Driver {
#define EXT_DECLARE(name) decltype(&::name) name;
  EXT_DRIVER_FUNCTIONS(EXT_DECLARE)
#undef EXT_DECLARE
};

const Driver& driver();

// Throws std::runtime_error, naming `action`, unless `result` is success.
void check(CUresult result, const char* action);

// As 1000 x major + 10 x minor. It needs none of the functions above, which an old driver lacks.
int driver_version();

struct Device {
  CUdevice handle;
  CUcontext primary_context;
};

const Device& open_device(int index);

// Makes a context of that device current for a scope. A new thread has none, and a tensor may be
// on another device. One that is current already stays: in a green context, the null stream is
// that context's own.
class ContextScope {
 public:
  explicit ContextScope(const Device& device);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

// Lets this thread allocate while a CUDA graph is being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace ext
