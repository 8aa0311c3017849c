// Stands in for ExecuTorch's llama:: kernels, which its aarch64 wheel has only for PyTorch. These do no work, so a
// count of instructions with them is a lower bound.
#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/operator_registry.h>

using namespace executorch::runtime;

static void leave_the_cache(KernelRuntimeContext&, Span<EValue*>) {}

static void shape_like_the_query(KernelRuntimeContext&, Span<EValue*> stack) {
  (void)resize_tensor(stack[stack.size() - 1]->toTensor(), stack[0]->toTensor().sizes());
}

static const Kernel kernels[] = {
    Kernel("llama::update_cache.out", leave_the_cache),
    Kernel("llama::custom_sdpa.out", shape_like_the_query),
};
static const Error registered = register_kernels({kernels, 2});
