// What PyTorch asks of an accelerator beside memory and kernels: generators, streams, events and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "memory.h"

namespace simulated {

// Called with the cause each time that a host would have to wait for a GPU.
std::atomic<void (*)(const char*)> wait_listener = nullptr;

void note_wait(const std::string& cause) {
  if (auto listener = wait_listener.load()) {
    listener(cause.c_str());
  }
}

// Draws from a CPU generator of its own, so the CPU's random numbers are left alone.
struct Generator : c10::GeneratorImpl {
  at::Generator host;

  explicit Generator(at::Generator host)
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(host.clone()); }
};

at::Generator& default_generator = *new at::Generator;

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream = 0;

// Kernels have run by the time that they return, so streams are only names and events are only times.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Clock::time_point* time_of(void* event) { return static_cast<Clock::time_point*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "There is one simulated device, and no ", device);
  }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }
  void synchronizeDevice(c10::DeviceIndex) const override { note_wait("synchronize"); }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(++last_stream); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { note_wait("Stream.synchronize"); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete time_of(std::exchange(*event, new Clock::time_point(Clock::now())));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete time_of(event); }
  void block(void*, const c10::Stream&) const override {}
  // As on a device that is far behind the host, an event has passed only once it or a later one is waited for.
  bool queryEvent(void* event) const override { return *time_of(event) <= awaited; }
  void synchronizeEvent(void* event) const override {
    note_wait("Event.synchronize");
    awaited = std::max(awaited, *time_of(event));
  }
  mutable Clock::time_point awaited;
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*time_of(end) - *time_of(start)).count();
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>(at::detail::createCPUGenerator());
  }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr resized = device_allocator.allocate(size);
    if (size && storage.data()) {
      std::memcpy(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

}  // namespace simulated
