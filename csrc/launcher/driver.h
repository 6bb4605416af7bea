// The CUDA driver, opened on first use so that the module imports on a machine without one.
#pragma once

#include <cuda.h>

namespace ext {

#define EXT_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)            \
  X(cuCtxPopCurrent)            \
  X(cuCtxPushCurrent)           \
  X(cuDeviceGet)                \
  X(cuDevicePrimaryCtxRetain)   \
  X(cuFuncGetParamInfo)         \
  X(cuFuncSetAttribute)         \
  X(cuGetErrorString)           \
  X(cuInit)                     \
  X(cuLaunchKernel)             \
  X(cuMemAlloc)                 \
  X(cuMemsetD32Async)           \
  X(cuModuleGetFunction)        \
  X(cuModuleLoadData)           \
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

// The context that PyTorch uses for a device.
CUcontext primary_context(int device);

// Makes a context current for a scope. A new thread has none, and a tensor may be on another
// device.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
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
