// The device's memory: host memory, counted as CUDA's caching allocator counts it.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

namespace simulated {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
constexpr size_t kRounding = 512;
constexpr size_t kTotalMemory = size_t(16) << 30;

// Set while this thread runs a CPU kernel for the device, whose allocations are then the device's.
thread_local bool is_in_kernel = false;

// Never destroyed, since tensors may be freed after the library's statics are.
struct Blocks {
  std::mutex mutex;
  c10::Allocator* host = c10::GetDefaultCPUAllocator();
  std::unordered_map<void*, size_t> on_device;
  std::map<const void*, size_t> pinned;
  c10::CachingAllocator::Stat bytes;
  size_t capacity = kTotalMemory;
}& blocks = *new Blocks;

void free_block(void* address) {
  std::lock_guard lock(blocks.mutex);
  if (auto block = blocks.on_device.extract(address)) {
    blocks.bytes.decrease(block.mapped());
  }
  blocks.pinned.erase(address);
  blocks.host->raw_deallocate(address);
}

void* allocate_on_device(size_t size) {
  if (size == 0) {
    return nullptr;
  }
  size = (size + kRounding - 1) / kRounding * kRounding;
  std::lock_guard lock(blocks.mutex);
  TORCH_CHECK_WITH(OutOfMemoryError, blocks.bytes.current + size <= blocks.capacity,
                   "The simulated device is out of memory. Tried to allocate ", size, " bytes.");
  void* address = blocks.host->raw_allocate(size);
  blocks.on_device[address] = size;
  blocks.bytes.increase(size);
  return address;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(blocks.mutex);
  auto block = blocks.pinned.upper_bound(address);
  if (block == blocks.pinned.begin()) {
    return false;
  }
  --block;
  return address < static_cast<const char*>(block->first) + block->second;
}

template <typename Base>
struct BlockAllocator : Base {
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
};

// Stands in for the CPU's allocator.
struct HostAllocator : BlockAllocator<c10::Allocator> {
  c10::DataPtr allocate(size_t size) override {
    void* address = is_in_kernel ? allocate_on_device(size) : blocks.host->raw_allocate(size);
    return {address, address, free_block, c10::kCPU};
  }
}& host_allocator = *new HostAllocator;

struct PinnedAllocator : BlockAllocator<c10::Allocator> {
  c10::DataPtr allocate(size_t size) override {
    void* address = blocks.host->raw_allocate(size);
    std::lock_guard lock(blocks.mutex);
    blocks.pinned[address] = size;
    return {address, address, free_block, c10::kCPU};
  }
}& pinned_allocator = *new PinnedAllocator;

struct DeviceAllocator : BlockAllocator<c10::DeviceAllocator> {
  c10::DataPtr allocate(size_t size) override {
    void* address = allocate_on_device(size);
    return {address, address, free_block, kDevice};
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    std::lock_guard lock(blocks.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.reserved_bytes[0] = blocks.bytes;  // 0 is "all"
    stats.requested_bytes[0] = blocks.bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    std::lock_guard lock(blocks.mutex);
    blocks.bytes.reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard lock(blocks.mutex);
    blocks.bytes.reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    std::lock_guard lock(blocks.mutex);
    return {kTotalMemory - blocks.bytes.current, kTotalMemory};
  }
}& device_allocator = *new DeviceAllocator;

}  // namespace simulated
