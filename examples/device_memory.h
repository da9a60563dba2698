// Stands in for an engine's allocator: arrays on the first GPU if there is one, else on the CPU.
#pragma once

#include <pagewarp/tensor.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <vector>

#ifdef EXAMPLE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

class Memory {
 public:
  Memory() {
#ifdef EXAMPLE_HAS_CUDA
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) device_ = pagewarp::Device::cuda(0);
#endif
  }

  [[nodiscard]] pagewarp::Device device() const { return device_; }
  [[nodiscard]] bool on_gpu() const { return device_.kind == pagewarp::DeviceKind::kCuda; }

  /// A copy of `values` that lives as long as this object.
  template <class T>
  pagewarp::TensorView upload(const std::vector<T>& values, pagewarp::DType dtype,
                              std::initializer_list<std::int64_t> shape) {
    void* data = nullptr;
    if (!values.empty()) {
      data = blocks_.emplace_back(allocate(values.size() * sizeof(T))).get();
      copy(data, values.data(), values.size() * sizeof(T));
    }
    return pagewarp::TensorView::contiguous(data, dtype, device_, shape);
  }

  template <class T>
  void download(const pagewarp::TensorView& tensor, std::vector<T>& values) const {
    copy(values.data(), tensor.data, values.size() * sizeof(T));
  }

 private:
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
#ifdef EXAMPLE_HAS_CUDA
    if (on_gpu()) {
      void* data = nullptr;
      require(cudaMalloc(&data, bytes));
      return {data, cudaFree};
    }
#endif
    return {::operator new(bytes), [](void* data) { ::operator delete(data); }};
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef EXAMPLE_HAS_CUDA
    if (on_gpu()) return require(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
    std::memcpy(to, from, bytes);
  }

#ifdef EXAMPLE_HAS_CUDA
  static void require(cudaError_t result) {
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
  }
#endif

  pagewarp::Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};
