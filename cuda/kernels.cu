// The CUDA back end. It works on the current device and the caller's stream, and never waits.
#include "apply.cuh"
#include "compress.cuh"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

template <class Enqueue>
int run(const dgc_call& call, Enqueue enqueue) {
  dgc::gpu::Launcher launcher(call);
  launcher.upload();
  enqueue(launcher, call);
  last_error = launcher.error;
  return launcher.error ? DGC_DEVICE_ERROR : DGC_OK;
}

}  // namespace

int64_t dgc_scratch_bytes(const dgc_layout* layout) {
  dgc_call call = {};
  call.layout = layout;
  return dgc::gpu::Launcher(call).scratch_bytes;
}

int dgc_measure(const dgc_call* call) {
  return run(*call, [](dgc::gpu::Launcher& launcher, const dgc_call& call) {
    dgc::gpu::measure(launcher, static_cast<double*>(call.payload));
  });
}

int dgc_compress(const dgc_call* call) { return run(*call, dgc::gpu::compress); }

int dgc_apply(const dgc_call* call) { return run(*call, dgc::gpu::apply); }

const char* dgc_explain(int status) {
  return status == DGC_DEVICE_ERROR ? cudaGetErrorString(last_error) : dgc::explain(status);
}
