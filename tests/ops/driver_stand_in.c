// A CUDA driver that runs nothing and prints what it was given. It is compiled against NVIDIA's cuda.h, so it reads
// arguments with the true layouts, constants and symbol names.
#include <cuda.h>
#include <stdio.h>

char calls[4096];
static int length;
#define RECORD(...) (length += snprintf(calls + length, sizeof calls - length, __VA_ARGS__), CUDA_SUCCESS)

const int sizes[] = {sizeof(CUlaunchConfig), sizeof(CUlaunchAttribute), _Alignof(CUlaunchAttribute)};

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : NULL;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}
// Handles need more than 32 bits, so one that is cut to an int shows.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(0xc00000000 + device);
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return RECORD("push %p\n", context); }
CUresult cuCtxPopCurrent(CUcontext *context) { return RECORD("pop\n"); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)0xa00000000;
  return RECORD("load %s\n", (const char *)image + 2);
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)0xf00000000;
  return RECORD("find %s in %p\n", name, module);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return RECORD("allow %p %d bytes\n", function, value);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  if (extra || !c->gridDimX) return CUDA_ERROR_INVALID_VALUE;
  int overlap = c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                c->attrs->value.programmaticStreamSerializationAllowed == 1;
  return RECORD("launch %p grid %u %u %u block %u %u %u shared %u stream %p overlap %d argument %d\n", function,
                c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes,
                c->hStream, overlap, *(int *)parameters[0]);
}
