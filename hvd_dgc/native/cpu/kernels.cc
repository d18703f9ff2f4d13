// The CPU back end. CMake compiles it once for each instruction set.
#include "apply.h"
#include "compress.h"

int64_t dgc_scratch_bytes(const dgc_layout* layout) {
  return dgc::cpu::Workspace(*layout, nullptr).bytes;
}

int dgc_measure(const dgc_call* call) {
  dgc::cpu::Workspace workspace(*call->layout, call->scratch);
  *static_cast<double*>(call->payload) = dgc::cpu::gradient_squares(*call, workspace);
  return DGC_OK;
}

int dgc_compress(const dgc_call* call) {
  dgc::cpu::compress(*call);
  return DGC_OK;
}

int dgc_apply(const dgc_call* call) { return dgc::cpu::apply(*call); }

const char* dgc_explain(int status) { return dgc::explain(status); }

// 2 if this processor can run the AVX-512 build, 1 for the AVX2 build, otherwise 0.
extern "C" DGC_EXPORT int dgc_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}
