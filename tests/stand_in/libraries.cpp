// cuBLAS, and the calls of cuDNN that the benchmark makes. Each operation is one launch.
#include <cudnn_ops.h>

#include "machine.h"

using namespace stand_in;

namespace {

// A handle of either library remembers its stream.
struct Handle {
  void* stream = nullptr;
};

// Real cuDNN makes and checks the descriptors, which needs no GPU.
cudnnStatus_t run(const char* name, cudnnHandle_t handle,
                  std::initializer_list<const void*> scalars,
                  std::initializer_list<std::pair<cudnnTensorDescriptor_t, const void*>> tensors) {
  for (const void* scalar : scalars) {
    if (!scalar || machine().is_on_device(scalar)) return CUDNN_STATUS_BAD_PARAM;
  }
  for (const auto& [descriptor, data] : tensors) {
    size_t bytes = 0;
    if (const cudnnStatus_t status = cudnnGetTensorSizeInBytes(descriptor, &bytes)) return status;
    const char* first = static_cast<const char*>(data);
    if (!machine().is_on_device(first) || !machine().is_on_device(first + bytes - 1)) {
      return CUDNN_STATUS_BAD_PARAM;
    }
  }
  const cudaError_t status = machine().launch(name, reinterpret_cast<Handle*>(handle)->stream);
  return status ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return 0;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(Handle*, void*, void*, void*, void*, void*, void*, int wanted,
                                   void*, int* count) {
  *count = wanted;
  return 0;
}

int cublasLtMatmul(Handle*, void* operation, void* alpha, void* a, void* a_layout, void* b,
                   void* b_layout, void* beta, void* c, void* c_layout, void* d, void* d_layout,
                   void* algorithm, void* workspace, size_t workspace_bytes, void* stream) {
  return machine().launch(__func__, stream);
}

#define MULTIPLIES(name) \
  int name(Handle* handle) { return machine().launch(#name, handle->stream); }
MULTIPLIES(cublasDdot_v2)
MULTIPLIES(cublasDgemmStridedBatched)
MULTIPLIES(cublasDgemm_v2)
MULTIPLIES(cublasDgemv_v2)
MULTIPLIES(cublasDotEx)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemv_v2)

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return cudnnStatus_t(cublasCreate_v2(reinterpret_cast<Handle**>(handle)));
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return cudnnStatus_t(cublasSetStream_v2(reinterpret_cast<Handle*>(handle), stream));
}

using Tensor = cudnnTensorDescriptor_t;

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t,
                                     const void* alpha, Tensor x_layout, const void* x,
                                     const void* beta, Tensor y_layout, void* y) {
  return run(__func__, handle, {alpha, beta}, {{x_layout, x}, {y_layout, y}});
}

cudnnStatus_t cudnnActivationBackward(cudnnHandle_t handle, cudnnActivationDescriptor_t,
                                      const void* alpha, Tensor y_layout, const void* y,
                                      Tensor dy_layout, const void* dy, Tensor x_layout,
                                      const void* x, const void* beta, Tensor dx_layout, void* dx) {
  return run(__func__, handle, {alpha, beta},
             {{y_layout, y}, {dy_layout, dy}, {x_layout, x}, {dx_layout, dx}});
}

cudnnStatus_t cudnnSoftmaxForward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t, cudnnSoftmaxMode_t,
                                  const void* alpha, Tensor x_layout, const void* x,
                                  const void* beta, Tensor y_layout, void* y) {
  return run(__func__, handle, {alpha, beta}, {{x_layout, x}, {y_layout, y}});
}

cudnnStatus_t cudnnSoftmaxBackward(cudnnHandle_t handle, cudnnSoftmaxAlgorithm_t,
                                   cudnnSoftmaxMode_t, const void* alpha, Tensor y_layout,
                                   const void* y, Tensor dy_layout, const void* dy,
                                   const void* beta, Tensor dx_layout, void* dx) {
  return run(__func__, handle, {alpha, beta}, {{y_layout, y}, {dy_layout, dy}, {dx_layout, dx}});
}

}  // extern "C"

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2)
