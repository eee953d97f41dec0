// The part of the CUDA runtime that torch and our library call. Anything else reaches NVIDIA's own
// runtime, which finds no driver and fails.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "machine.h"

using namespace stand_in;

namespace {

thread_local cudaError_t sticky = cudaSuccess;
// Between `<<<...>>>` and the launch that it configures.
thread_local cudaLaunchConfig_t pending;

// By host address. Only the loader writes to it, as it runs each library's constructors.
auto& kernel_names() {
  static auto* const names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t remember(cudaError_t status) {
  return status == cudaSuccess ? status : sticky = status;
}

template <class T>
cudaError_t put(T* result, std::type_identity_t<T> value) {
  if (result) *result = value;
  return cudaSuccess;
}

cudaError_t reserve(void** result, size_t bytes, cudaMemoryType type) {
  *result = bytes ? machine().allocate(bytes, type) : nullptr;
  return remember(bytes && !*result ? cudaErrorMemoryAllocation : cudaSuccess);
}

// An event is the time at which the machine gets to it.
double& time_of(cudaEvent_t event) { return *reinterpret_cast<double*>(event); }

}  // namespace

extern "C" {

void stand_in_start_log() { machine().start_log(); }
const char* stand_in_stop_log() { return machine().stop_log(); }

cudaError_t cudaGetLastError() { return std::exchange(sticky, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return sticky; }
cudaError_t cudaRuntimeGetVersion(int* version) { return put(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int* version) { return put(version, CUDART_VERSION); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return put(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return put(count, gpus().size()); }
cudaError_t cudaGetDevice(int* device) { return put(device, current_device); }
cudaError_t cudaDeviceCanAccessPeer(int* possible, int, int) { return put(possible, false); }

cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= gpus().size()) return remember(cudaErrorInvalidDevice);
  return put(&current_device, device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  const Gpu& gpu = gpus().at(device);
  std::memset(p, 0, sizeof *p);
  std::snprintf(p->name, sizeof p->name, "Stand-in %s", gpu.name);
  p->major = gpu.major;
  p->minor = gpu.minor;
  p->multiProcessorCount = gpu.multiprocessors;
  p->maxThreadsPerMultiProcessor = gpu.threads_per_multiprocessor;
  p->maxBlocksPerMultiProcessor = gpu.threads_per_multiprocessor / 64;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = gpu.shared_kib << 10;
  p->l2CacheSize = gpu.l2_mib << 20;
  p->totalGlobalMem = size_t(gpu.memory_gib) << 30;
  p->warpSize = 32;
  p->sharedMemPerBlock = 48 << 10;
  p->regsPerMultiprocessor = p->regsPerBlock = 1 << 16;
  p->maxThreadsPerBlock = 1024;
  std::ranges::copy(std::initializer_list{1024, 1024, 64}, p->maxThreadsDim);
  std::ranges::copy(std::initializer_list{INT32_MAX, 65535, 65535}, p->maxGridSize);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, device);
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrL2CacheSize, p.l2CacheSize},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrClockRate, 1'000'000},  // In kHz.
      {cudaDevAttrMemoryClockRate, 1'000'000},
      {cudaDevAttrGlobalMemoryBusWidth, 4096},
  };
  for (const auto& [key, answer] : known) {
    if (key == attribute) return put(value, answer);
  }
  return remember(cudaErrorInvalidValue);
}

// Memory

cudaError_t cudaMalloc(void** p, size_t bytes) { return reserve(p, bytes, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void** p, size_t bytes, unsigned) {
  return reserve(p, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* p) {
  machine().free(p);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* p) { return cudaFree(p); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = size_t(gpus()[current_device].memory_gib) << 30;
  return put(free, *total);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  return put(attributes, machine().locate(p));
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
  return remember(machine().launch(__func__, stream));
}

cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t stream) {
  return remember(machine().launch(__func__, stream));
}

// Device memory reads as zeros.
cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (!machine().is_on_device(to)) std::memset(to, 0, bytes);
  return remember(machine().launch(__func__, stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaDeviceSynchronize();
}

// Kernels

void** __cudaRegisterFatBinary(void* binary) { return new void*(binary); }

void __cudaRegisterFunction(void**, const void* address, char*, const char* name) {
  kernel_names()[address] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* address) {
  return put(kernel, address);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return put(&pending, {grid, block, shared, stream});
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  put(grid, pending.gridDim);
  put(block, pending.blockDim);
  put(shared, pending.dynamicSmemBytes);
  return put(stream, pending.stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const auto entry = kernel_names().find(kernel);
  if (entry == kernel_names().end()) return remember(cudaErrorInvalidDeviceFunction);
  if (!fits(grid, block, shared)) return remember(cudaErrorInvalidConfiguration);
  // The kernel of `torch.cuda._sleep` takes a number of cycles, which last a nanosecond here.
  const bool sleeps = std::strstr(entry->second, "spin_kernel");
  const double seconds = sleeps ? 1e-9 * *static_cast<int64_t*>(arguments[0]) : kLaunchSeconds;
  return remember(machine().launch(entry->second, stream, seconds));
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, args, config->dynamicSmemBytes,
                          config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  const Gpu& gpu = gpus()[current_device];
  std::memset(attributes, 0, sizeof *attributes);
  attributes->binaryVersion = attributes->ptxVersion = 10 * gpu.major + gpu.minor;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 40;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                   int threads, size_t, unsigned) {
  return put(blocks, gpus()[current_device].threads_per_multiprocessor / threads);
}

// Streams and events. All streams share the machine's one queue.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  put(lowest, 0);
  return put(highest, -3);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return put(stream, reinterpret_cast<cudaStream_t>(new Stream{current_device}));
}

cudaError_t cudaDeviceSynchronize() {
  if (machine().is_capturing()) return remember(cudaErrorStreamCaptureUnsupported);
  return remember(machine().wait_until(machine().queue_end(), __func__));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream && stream_of(stream)->capturing) return remember(cudaErrorStreamCaptureUnsupported);
  return remember(machine().wait_until(machine().queue_end(), __func__));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return put(event, reinterpret_cast<cudaEvent_t>(new double(0)));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &time_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned) {
  return put(&time_of(event), machine().queue_end());
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return machine().has_reached(time_of(event)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return remember(machine().wait_until(time_of(event), __func__));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t begin, cudaEvent_t end) {
  return put(milliseconds, 1e3 * (time_of(end) - time_of(begin)));
}

// Graphs. A graph holds nothing, and its replay is one launch.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream) return remember(cudaErrorStreamCaptureUnsupported);
  machine().set_capturing(*stream_of(stream), true);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  machine().set_capturing(*stream_of(stream), false);
  return put(graph, reinterpret_cast<cudaGraph_t>(stream));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return put(status, cudaStreamCaptureStatus(stream && stream_of(stream)->capturing));
}

// Its later parameters differ between CUDA 12 and 13, and torch reads none of them for a plain
// graph.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                         cudaGraph_t*) asm("cudaStreamGetCaptureInfo");
cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status,
                         unsigned long long* id, cudaGraph_t* graph) {
  put(id, stream ? stream_of(stream)->capture_id : 0);
  put(graph, reinterpret_cast<cudaGraph_t>(stream));
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) {
  return put(nodes, 1);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return put(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  return remember(machine().launch(__func__, stream));
}

}  // extern "C"

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
