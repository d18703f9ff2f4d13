// One TensorFlow op that makes one call of api.h. It is compiled against the installed TensorFlow
// on first use, and reaches the kernels through pointers that Python hands over.
#include <vector>

#include "api.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "xla/stream_executor/stream.h"

namespace {

using namespace tensorflow;

struct BackEnd {
  decltype(&dgc_scratch_bytes) scratch_bytes;
  decltype(&dgc_compress) compress;
  decltype(&dgc_apply) apply;
  decltype(&dgc_explain) explain;
} back_ends[2];

REGISTER_OP("HvdDgcKernel")
    .Input("layout: int64")
    .Input("step: int64")
    .Input("audit: bool")
    .Input("settings: double")
    .Input("received_payload: int64")
    .Input("received_sum32: float")
    .Input("received_sum64: double")
    .Input("variables: N * resource")  // the ledger, then the weights and their state
    .Input("gradients: T")             // one for each tensor, or none
    .Output("payload: int64")
    .Output("sum32: float")
    .Output("sum64: double")
    .Attr("kernel: {'compress', 'apply'}")
    .Attr("places: list(int)")  // in the address table, for each variable after the ledger
    .Attr("gain: float")
    .Attr("clip_norm: float")
    .Attr("N: int")
    .Attr("T: list(type) >= 0")
    .SetIsStateful()
    .SetShapeFn([](shape_inference::InferenceContext* context) {
      for (int i = 0; i < 3; ++i) context->set_output(i, context->Vector(context->UnknownDim()));
      return absl::OkStatus();
    });

enum Input { kLayout, kStep, kAudit, kSettings, kPayload, kSum32, kSum64, kLedger };

template <bool gpu>
class KernelOp : public OpKernel {
 public:
  explicit KernelOp(OpKernelConstruction* context) : OpKernel(context) {
    std::string kernel;
    OP_REQUIRES_OK(context, context->GetAttr("kernel", &kernel));
    OP_REQUIRES_OK(context, context->GetAttr("places", &places_));
    OP_REQUIRES_OK(context, context->GetAttr("gain", &gain_));
    OP_REQUIRES_OK(context, context->GetAttr("clip_norm", &clip_norm_));
    compresses_ = kernel == "compress";
  }

  void Compute(OpKernelContext* context) override { OP_REQUIRES_OK(context, Run(context)); }

 private:
  absl::Status Run(OpKernelContext* context) {
    const BackEnd& back_end = back_ends[gpu];
    dgc_call call = {};
    call.layout = static_cast<dgc_layout*>(context->input(kLayout).data());
    call.step = context->input(kStep).scalar<int64_t>()();
    call.audit = context->input(kAudit).scalar<bool>()();
    call.settings = static_cast<dgc_settings*>(context->input(kSettings).data());
    call.gain = gain_;
    call.clip_norm = clip_norm_;
    if constexpr (gpu)
      call.stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    else
      call.threads = context->device()->tensorflow_cpu_worker_threads()->num_threads;

    std::vector<Tensor> variables(1 + places_.size());
    for (size_t i = 0; i < variables.size(); ++i)
      TF_RETURN_IF_ERROR(GetWritable(context, kLedger + i, &variables[i]));
    call.ledger = static_cast<dgc_note*>(variables[0].data());

    int64_t count = call.layout->tensors;
    std::vector<void*> addresses(DGC_COLUMNS * count);
    for (size_t i = 0; i < places_.size(); ++i) addresses[places_[i]] = variables[1 + i].data();
    for (int first = kLedger + variables.size(), i = 0; first + i < context->num_inputs(); ++i) {
      const Tensor &gradient = context->input(first + i), &weights = variables[1 + i];
      if (gradient.TotalBytes() != weights.TotalBytes())
        return absl::InvalidArgumentError("a gradient differs in size from its variable");
      addresses[DGC_GRADIENT * count + i] = gradient.data();
    }
    call.addresses = addresses.data();

    TF_RETURN_IF_ERROR(SetMessage(context, &call));
    Tensor scratch;
    TF_RETURN_IF_ERROR(
        context->allocate_temp(DT_UINT8, {back_end.scratch_bytes(call.layout)}, &scratch));
    call.scratch = scratch.data();
    int status = call.payload && call.ranks < 1 ? DGC_PLANS_DIFFER
                 : compresses_                  ? back_end.compress(&call)
                                                : back_end.apply(&call);
    if (gpu && !status && call.audit && !compresses_)
      TF_RETURN_IF_ERROR(ReadFault(context, call, &status));
    return status ? absl::FailedPreconditionError(back_end.explain(status)) : absl::OkStatus();
  }

  // Compress writes the outputs. Apply reads the inputs, where an empty payload stands for none.
  absl::Status SetMessage(OpKernelContext* context, dgc_call* call) {
    int64_t words = call->layout->payload_bytes / sizeof(int64_t);
    int64_t sizes[] = {words, call->layout->sum32_size, call->layout->sum64_size};
    void* parts[3];
    for (int i = 0; i < 3; ++i) {
      Tensor* output;
      TF_RETURN_IF_ERROR(context->allocate_output(i, {compresses_ ? sizes[i] : 0}, &output));
      const Tensor& part = compresses_ ? *output : context->input(kPayload + i);
      parts[i] = part.NumElements() ? part.data() : nullptr;
      if (i == 0) call->ranks = part.NumElements() % words ? 0 : part.NumElements() / words;
    }
    call->payload = parts[0];
    call->sum32 = static_cast<float*>(parts[1]);
    call->sum64 = static_cast<double*>(parts[2]);
    return absl::OkStatus();
  }

  // A read of a variable shares its buffer, so while one is alive the variable needs a new buffer.
  static absl::Status GetWritable(OpKernelContext* context, int input, Tensor* result) {
    core::RefCountPtr<Var> variable;
    TF_RETURN_IF_ERROR(
        LookupResource(context, context->input(input).flat<ResourceHandle>()(0), &variable));
    mutex_lock lock(*variable->mu());
    Tensor* value = variable->tensor();
    if (!value->RefCountIsOne()) {
      Tensor copy;
      TF_RETURN_IF_ERROR(context->allocate_temp(value->dtype(), value->shape(), &copy));
      if constexpr (gpu) {
        auto target = DeviceBytes(copy.data(), copy.TotalBytes());
        TF_RETURN_IF_ERROR(context->op_device_context()->stream()->Memcpy(
            &target, DeviceBytes(value->data(), copy.TotalBytes()), copy.TotalBytes()));
      } else {
        memcpy(copy.data(), value->data(), copy.TotalBytes());
      }
      *value = copy;
    }
    *result = *value;
    return absl::OkStatus();
  }

  // Waits for the GPU, so this happens only in the steps with an audit.
  static absl::Status ReadFault(OpKernelContext* context, const dgc_call& call, int* status) {
    auto* stream = context->op_device_context()->stream();
    double fault;
    TF_RETURN_IF_ERROR(
        stream->Memcpy(&fault, DeviceBytes(&call.ledger->fault, sizeof fault), sizeof fault));
    TF_RETURN_IF_ERROR(stream->BlockHostUntilDone());
    *status = fault;
    return absl::OkStatus();
  }

  // The name of this type differs between TensorFlow releases.
  template <class Bytes>
  static Bytes BytesOf(absl::Status (stream_executor::Stream::*)(Bytes*, uint64_t));
  using DeviceBytes = decltype(BytesOf(&stream_executor::Stream::MemZero));

  std::vector<int64_t> places_;
  float gain_, clip_norm_;
  bool compresses_;
};

REGISTER_KERNEL_BUILDER(Name("HvdDgcKernel").Device(DEVICE_CPU), KernelOp<false>);

#ifdef DGC_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("HvdDgcKernel")
                            .Device(DEVICE_GPU)
                            .HostMemory("layout")
                            .HostMemory("step")
                            .HostMemory("audit")
                            .HostMemory("variables"),
                        KernelOp<true>);
#endif

}  // namespace

extern "C" DGC_EXPORT void dgc_bind(int gpu, const BackEnd* back_end) {
  back_ends[gpu] = *back_end;
}
