// PyTorch's CPU kernels, called directly: no Python, no autograd, no dispatcher.
#include "peers.hpp"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_add_relu_cpu_dispatch.h>
#include <ATen/ops/add_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu_backward_cpu_dispatch.h>
#include <ATen/ops/gelu_cpu_dispatch.h>
#include <ATen/ops/native_batch_norm_backward_cpu_dispatch.h>
#include <ATen/ops/native_batch_norm_cpu_dispatch.h>
#include <ATen/ops/relu_cpu_dispatch.h>
#include <ATen/ops/silu_backward_cpu_dispatch.h>
#include <ATen/ops/silu_cpu_dispatch.h>
#include <ATen/ops/threshold_backward_cpu_dispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <torch/version.h>

namespace {

const c10::InferenceMode no_autograd;

// Backward allocates dx, and a large one can land on fresh pages whatever malloc is told. This
// gives it the buffer that the other contenders write to.
struct LendingAllocator final : c10::Allocator {
    struct Offer {
        void *data;
        size_t bytes;
        int request; // which request for that size takes it, counting from 1
    };
    static inline thread_local Offer offer{};

    LendingAllocator() { c10::SetCPUAllocator(this); }
    c10::DataPtr allocate(size_t bytes) override {
        if (offer.request > 0 && bytes == offer.bytes) {
            offer.request--;
            if (offer.request == 0) return {offer.data, at::kCPU};
        }
        return c10::GetDefaultCPUAllocator()->allocate(bytes);
    }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
        return c10::GetDefaultCPUAllocator()->raw_deleter();
    }
    void copy_data(void *to, const void *from, size_t bytes) const override {
        default_copy_data(to, from, bytes);
    }
};

at::Tensor tensor(const Job &job, void *data) {
    const at::ScalarType types[] = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
    std::vector<int64_t> sizes = {job.outer, job.channels};
    if (job.inner > 1) sizes.push_back(job.inner);
    return at::from_blob(data, sizes, types[int(job.type)]);
}

at::Tensor per_channel(const Job &job, void *data) {
    return at::from_blob(data, {job.channels},
                         job.type == Job::Type::f64 ? at::kDouble : at::kFloat);
}

} // namespace

Calls aten_norm(const Job &job) {
    if (at::get_num_threads() != job.threads) at::set_num_threads(job.threads);
    at::Tensor x = tensor(job, job.x), output = tensor(job, job.output);
    at::Tensor mean = per_channel(job, job.mean), invstd = per_channel(job, job.invstd);
    std::optional<at::Tensor> weight = per_channel(job, job.weight),
                              bias = per_channel(job, job.bias),
                              running_mean = per_channel(job, job.running_mean),
                              running_var = per_channel(job, job.running_var);
    if (job.op != Job::Op::backward)
        return {{[=]() mutable {
            at::cpu::native_batch_norm_out(output, mean, invstd, x, weight, bias, running_mean,
                                           running_var, job.op == Job::Op::train, job.momentum,
                                           job.eps);
        }}};
    // Backward's "out" form only adds a copy to this one, which allocates its results.
    static LendingAllocator allocator;
    auto backward = [=, gradient = tensor(job, job.gradient), bytes = output.nbytes()] {
        // ATen allocates dx twice, and drops the first unused.
        LendingAllocator::offer = {job.output, bytes, 2};
        return at::cpu::native_batch_norm_backward(gradient, x, weight, running_mean, running_var,
                                                   mean, invstd, true, job.eps, {true, true, true});
    };
    return {{backward, [=] {
                 auto [dx, dweight, dbias] = backward();
                 if (dx.data_ptr() != job.output) throw std::runtime_error("ATen put dx elsewhere");
                 per_channel(job, job.dweight).copy_(dweight);
                 per_channel(job, job.dbias).copy_(dbias);
             }}};
}

Calls aten_tail(const Job &job) {
    if (job.op == Job::Op::backward) {
        at::Tensor dy = tensor(job, job.dy), saved = tensor(job, job.saved);
        return {{[=, gradient = tensor(job, job.gradient)]() mutable {
            switch (job.tail) {
            case Job::Tail::silu: at::cpu::silu_backward_out(gradient, dy, saved); break;
            case Job::Tail::gelu: at::cpu::gelu_backward_out(gradient, dy, saved); break;
            default: at::cpu::threshold_backward_out(gradient, dy, saved, 0);
            }
        }}};
    }
    at::Tensor y = tensor(job, job.output);
    if (job.tail == Job::Tail::silu) return {{[y]() mutable { at::cpu::silu_(y); }}};
    if (job.tail == Job::Tail::gelu) return {{[y]() mutable { at::cpu::gelu_(y); }}};
    at::Tensor residual = tensor(job, job.residual);
    Calls calls = {{[=]() mutable { at::cpu::relu_(at::cpu::add_(y, residual)); }}};
    if (job.type == Job::Type::f32 || job.type == Job::Type::f64)
        calls.push_back({[=]() mutable { at::cpu::_add_relu_(y, residual); }});
    return calls;
}

std::string aten_version() { return TORCH_VERSION " (" + at::get_cpu_capability() + ")"; }
