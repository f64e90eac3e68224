// The functions that Python calls through ctypes. The headers are parts of this one file, so that PyTorch's
// own headers are compiled once.
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "autocast.h"

using namespace simulated;

namespace at::native {
TORCH_API int64_t _fused_sdp_choice_cpp(const Tensor&, const Tensor&, const Tensor&, const std::optional<Tensor>&,
                                        double, bool, std::optional<double>, bool);
}

namespace {

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// Never destroyed, since that would take its kernels away.
torch::Library& library_for(Key key, const char* name_space = "aten") {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// `tensor.data = other` accepts any two dense tensors on the CPU or CUDA, but leaves this backend out.
void may_take_data(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  at::Tensor other = torch::jit::pop(*stack).toTensor(), tensor = torch::jit::pop(*stack).toTensor();
  stack->emplace_back(tensor.layout() == other.layout() && !tensor.is_meta() && !other.is_meta());
}

}  // namespace

extern "C" {

void install() {
  c10::SetCPUAllocator(&host_allocator, /*priority=*/1);
  c10::SetAllocator(kType, &device_allocator);
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Attention is fused wherever the CPU's would be.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::native::_fused_sdp_choice_cpp);
  for (Key key : {Key::PrivateUse1, Key::AutogradPrivateUse1}) {
    library_for(key).impl("_has_compatible_shallow_copy_type", boxed<may_take_data>());
  }
  library_for(Key::AutocastPrivateUse1, "_").fallback(torch::CppFunction::makeFallthrough());
}

void add_kernel(const char* name, bool is_product) {
  static torch::Library& library = library_for(Key::PrivateUse1);
  library.impl(name, is_product ? boxed<run_product>() : boxed<run_on_host<Key::CPU>>());
}

void add_sparse_kernel(const char* name) {
  static torch::Library& library = library_for(Key::SparsePrivateUse1);
  library.impl(name, boxed<run_on_host<Key::SparseCPU>>());
}

// The policies have the names of the lists in ATen/autocast_mode.h.
void add_autocast_kernel(const char* name, const char* policy) {
  static torch::Library& library = library_for(Key::AutocastPrivateUse1);
  static const std::map<std::string, torch::CppFunction (*)()> kernels = {
      {"LOWER_PRECISION_FP", boxed<run_in_lower_precision>},
      {"FP32", boxed<run_in_fp32>},
      {"FP32_SET_OPT_DTYPE", boxed<run_with_fp32_result>},
      {"PROMOTE", boxed<run_in_widest>},
  };
  library.impl(name, kernels.at(policy)());
}

void set_default_generator(c10::GeneratorImpl* generator) {
  default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void set_wait_listener(void (*listener)(const char*)) { wait_listener = listener; }

void set_memory_fraction(double fraction) {
  std::lock_guard lock(blocks.mutex);
  blocks.capacity = fraction * kTotalMemory;
}

void free_product_workspaces() {
  std::lock_guard lock(product_workspaces.mutex);
  product_workspaces.kept.clear();
}

}  // extern "C"
